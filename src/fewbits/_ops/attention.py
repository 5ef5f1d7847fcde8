"""`attention`."""


def attention() -> None:
    raise NotImplementedError
