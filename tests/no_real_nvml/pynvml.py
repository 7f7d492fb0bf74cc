"""Found instead of nvidia-ml-py by every test and its children: a host with no driver."""


class NVMLError(Exception):
    value = 12


def nvmlInit():
    raise NVMLError
