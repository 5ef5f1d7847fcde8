"""`softmax`."""


def softmax() -> None:
    raise NotImplementedError
