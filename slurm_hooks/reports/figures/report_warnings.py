"""What a report adds to the warnings in a job's records."""

from gpuenergy_magic.notices import WarningCode


class ReportWarning(WarningCode):
    ATTEMPTS_MISSING = "This report has records of only {found} of the job's {total} attempts."
    NODES_MISSING = (
        "This report has records from only {found} of {total} nodes{which}. The rest have not "
        "delivered theirs, or gave the job no GPU."
    )
    RECORD_NOT_FINAL = (
        "The job's record is not final: these are its figures at {as_of:%Y-%m-%d %H:%M:%S}."
    )
    ATTEMPT_AFTER_PERIOD = "A later attempt of this job ended after the period, and is left out."
    RECORDS_UNREADABLE = "Some records in this job's folder could not be read, and may be its own."
