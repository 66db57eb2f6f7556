"""`syncctl mount`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from syncd.cli.connecting import connect, use_handheld
from syncd.cli.options import DeviceOption
from syncd.cli.output import show_log
from syncd.errors import InvalidInput
from syncd.tools.mount.mounting import mount_each, mount_one, require_fuse


async def mount(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="An empty or a new folder.")],
    follow: Annotated[
        bool,
        typer.Option("--follow", help="Show each handheld as a subfolder while it is docked."),
    ] = False,
    device: DeviceOption = None,
) -> None:
    """Show a handheld's files in a folder, until Ctrl-C or `fusermount3 -u FOLDER`.

    A file is written to the handheld, whole, when it is closed. Changes made on the handheld
    appear within 3 seconds.

    Examples:
    syncctl mount ~/handheld
    syncctl mount --follow ~/Handhelds
    """
    if follow and device not in (None, os.environ.get("SYNCCTL_DEVICE")):
        raise InvalidInput("--follow shows every handheld, so it takes no --device")
    require_fuse()
    show_log("syncd.tools.mount")
    if follow:
        await mount_each(connect, folder)
        return
    async with connect() as client:
        # This refuses a locked or a reserved handheld before anything is mounted.
        async with use_handheld(client, device) as handheld:
            info = handheld.info
        await mount_one(client, info, folder)
