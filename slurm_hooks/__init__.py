"""GPU energy accounting for Slurm. In IPython, `%load_ext slurm_hooks` gives `%gpuenergy_job`."""

# Every hook imports this file, so it imports nothing, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__all__: list[str] = []


def load_ipython_extension(shell: "InteractiveShell") -> None:
    from .reports.job_magic import JobMagics

    shell.register_magics(JobMagics)
