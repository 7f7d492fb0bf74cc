"""`%gpuenergy_job`: a Slurm job's summary and power curve."""

# IPython's decorators and `display` have no annotations.
# mypy: allow-untyped-calls, allow-untyped-decorators
import os
import shlex
from pathlib import Path

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments
from IPython.display import display

from gpuenergy_magic.errors import GpuEnergyError
from gpuenergy_magic.report.renderers import html, text
from gpuenergy_magic.report.units import printable

from .job_lookup import find_steps
from .record_files import accounting_directory
from .report_contents import jobs_view
from .selection import Selection, listed


@magics_class
class JobMagics(Magics):
    @magic_arguments()
    @argument(
        "id",
        nargs="*",
        help="Such as 123, 123_4, 123.1 or 123,124. By default, the notebook's job.",
    )
    @argument("--accounting-dir", metavar="DIR", help="By default, the site's.")
    @argument("--cluster", metavar="NAME", action="append", help="Only these clusters' jobs.")
    @argument("--no-sacct", action="store_true", help="Do not ask sacct for the job's name.")
    @argument("--steps", action="store_true", help="Fail if the steps cannot be shown.")
    @line_magic
    def gpuenergy_job(self, line: str) -> None:
        """Show the GPU energy, the steps and the power curve of a Slurm job, running or ended."""
        try:
            options = self.gpuenergy_job.parser.parse_args(shlex.split(line, comments=True))
        except ValueError as error:
            raise UsageError(f"{error}.") from None
        ids = [one for one in listed(options.id or [os.environ.get("SLURM_JOB_ID", "")]) if one]
        if not ids:
            raise UsageError("Give a job's id, as in %gpuenergy_job 123.")
        selection, place = Selection(cluster=listed(options.cluster or ())), options.accounting_dir
        try:
            directory = accounting_directory(Path(place) if place else None)
            listing = find_steps(
                directory, selection, ids, ask_sacct=not options.no_sacct, required=options.steps
            )
        except GpuEnergyError as error:
            raise UsageError(" ".join(map(printable, str(error).split("\n")))) from None
        view = jobs_view(listing, selection.describe())
        shown = {
            "text/plain": "\n".join([text.render(view.summary()), *map(printable, listing.notes)]),
            "text/html": html.fragment(view.contents(listing.notes).page()),
        }
        display(shown, raw=True)
