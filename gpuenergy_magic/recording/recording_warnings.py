"""What to tell the user about a live measurement as a whole."""

from ..notices import WarningCode


class RecordingWarning(WarningCode):
    NOT_MEASURED = "Nothing was measured. {reason}"
    GPU_REFUSED = "{reason}"
    SAMPLER_ENDED = "The sampler was ended. What it had recorded until then is kept."
    SAMPLER_REPLACED = "The sampler was ended, and a new one took over."
    SAMPLER_FAILED = "The sampler had a fault: {reason}"
    SAMPLER_HANGS = "The sampler hangs in the driver. What it had recorded until then is kept."
    FILES_REMOVED = (
        "The sampler's files in {directory} were removed, so readings may be missing and unused "
        "GPUs may be counted. Set TMPDIR to a directory that is left alone."
    )
    FILES_RESTORED = (
        "The sampler's files in {directory} were removed, and it wrote them again. Set TMPDIR to a "
        "directory that is left alone."
    )
    DISK_FULL = "{directory} is full, so readings were lost. Make room, or set TMPDIR."
    FOLLOWER_FAULT = (
        "The follower failed, so figures that were read or logged meanwhile may be missing. A "
        "plain measurement's final figures do not depend on it. The cause: {problem}"
    )
    MIG = (
        "MIG is on, and only the whole board reports power. The energy includes whatever ran on "
        "its other instances."
    )
    ONLY_BUFFER = (
        "This card gives power only in the driver's buffer, so it may have no power sensor. The "
        "readings may then come from a model, and be far from the true power. The interval does "
        "not cover that."
    )
    STAMPS_MOVED = (
        "The driver's time stamps were {skew_ms:.0f} ms off the host's clock, and were moved to "
        "match it."
    )
    OTHER_PROCESS = "Another process (id {pids}) was using this GPU, and its energy is included."
    OTHER_MEASUREMENT = (
        "Another measurement, in another thread or task, overlapped this one on the same GPU. "
        "Each reports the whole board. To avoid counting twice, add them up with total(), or "
        "use measure(share=True)."
    )
    WORK_HAS_NO_OWNER = (
        "Some work was counted both here and in a measurement beside this one, since it came from "
        "a thread, worker or server that belongs to neither. total() counts it once. To keep it "
        "apart, count it in the thread that opened the measurement."
    )
    OWNER_UNKNOWN = (
        "This GPU is counted because this program may have used it: the driver did not show whose "
        "work ran on it. To be sure, choose the GPUs."
    )
    UNMATCHED_PROCESSES = (
        "{count} processes were using this GPU. Their ids do not match this container's, so "
        "another process may be included."
    )
    LABELS_INTERLEAVE = (
        "Labelled blocks ran side by side, in threads or tasks. Energy and counts went to the "
        "block that began last. To give each its share, use measure(share=True)."
    )
    MARKS_LOST = (
        "Labels or counts from other processes may be missing, since their file was removed or "
        "its disk was full. So the energy for each unit may be too high. Set TMPDIR to a directory "
        "that has room and is left alone."
    )
    COUNT_UNUSABLE = "A count of work was left out, since it is not a number of 0 or more."
    TOO_MANY_UNITS = (
        "Only the first {most} units were counted. A unit names a kind of work, such as tokens."
    )
    LIMIT_LEFT_OVER = "{description}"
    LIMIT_NOT_RESTORED = "{problem}"
