"""The tools. Each is one folder, and a client of the heart, which imports none of them.

A line here adds a command to `syncctl`: its name, its "module:attribute", and its line in the help.
"""

COMMANDS = {
    "Devices": {
        "report": ("report.commands:report", "Save what a maintainer needs to mend a fault."),
    },
    "Sharing": {
        "run": ("run.commands:run", "Reserve a device, and run a command on it."),
    },
    "Accelerators": {
        "bench": ("bench.commands:bench", "Measure accelerators."),
        "trace": ("trace.commands:trace", "Show what an OpenCL or CUDA program did."),
        "debug": ("trace.debug.commands:debug", "Run an OpenCL program under gdb."),
    },
    "Handhelds": {
        "ls": ("files.commands:ls", "List its files."),
        "cat": ("files.commands:cat", "Write its files to standard output."),
        "push": ("files.commands:push", "Copy files and folders to it."),
        "pull": ("files.commands:pull", "Copy files and folders from it."),
        "mkdir": ("files.commands:mkdir", "Create folders on it."),
        "mv": ("files.commands:mv", "Rename or move its files and folders."),
        "rm": ("files.commands:rm", "Remove its files and folders."),
        "mount": ("mount.commands:mount", "Show its files in a folder here."),
        "launch": ("programs.commands:launch", "Start a program on it."),
        "app": ("programs.commands:app", "List, install and remove its programs."),
        "reg": ("settings.commands:app", "Read and change its registry."),
        "provision": ("settings.commands:provision", "Apply a provisioning document."),
    },
    "Sync": {
        "sync": ("sync.commands:sync", "Keep a folder here and one on a handheld in step."),
        "trash": ("trash.commands:app", "Get back a file that was deleted or replaced."),
        "backup": ("backup.commands:backup", "Save a snapshot of a handheld."),
        "restore": ("backup.commands:restore", "Write a snapshot back."),
        "snapshots": ("backup.commands:snapshots", "List the snapshots in a backup folder."),
        "export": ("export.commands:export", "Save contacts, the calendar or tasks."),
        "batch": ("batch.commands:batch", "Run a job's steps on many handhelds at once."),
    },
}
