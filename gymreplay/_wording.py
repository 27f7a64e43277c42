"""Things as they stand in a sentence."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def one_line(value: object) -> str:
    return " ".join(repr(value).split())
