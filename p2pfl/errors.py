"""The two ways a run can go wrong. Each carries one message that is fit to show to the user."""


class BadInput(ValueError):
    """The settings, files or model cannot work. The command line exits with status 2."""


class RunFailed(RuntimeError):
    """A run started and could not finish. The command line exits with status 1."""


def check_format(what: object, found: int, known: int) -> None:
    if found > known:
        raise BadInput(f"{what} has format {found}, from a later p2pfl; upgrade to read it")
