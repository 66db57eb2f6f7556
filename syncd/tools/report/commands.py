"""`syncctl report`."""

from pathlib import Path
from typing import Annotated

import typer

from syncd.cli.connecting import target
from syncd.cli.output import note
from syncd.simulator.pseudonyms import Pseudonyms
from syncd.simulator.reports import Report, write_report
from syncd.system.doctor.examination import examine
from syncd.system.doctor.machine import Machine


async def report(
    file: Annotated[Path, typer.Argument(metavar="FILE.zip", help="The file to write.")],
) -> None:
    """Save what a maintainer needs in order to mend a fault without your hardware.

    Example: syncctl report report.zip
    """
    pseudonyms = Pseudonyms()
    examined = await examine(target.bus, target.timeout, Machine())
    findings = [
        finding.model_copy(
            update={
                "message": pseudonyms.in_message(finding.message),
                "subject": pseudonyms.in_message(finding.subject),
                "remedy": "",
            }
        )
        for finding in examined.findings
    ]
    versions = {"client": examined.client_version}
    write_report(file, Report(command="syncctl report", versions=versions, findings=findings))
    note(f"Wrote {file}.")
