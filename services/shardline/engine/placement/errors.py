"""Why a model cannot be placed, and how messages spell sizes."""


class PlacementError(Exception):
    """The message is whole, and meant for the user."""


class DoesNotFitError(PlacementError):
    """Memory is short, so that other flags may succeed."""


def spell_bytes(count: int) -> str:
    if count >= 10 << 30:
        return f"{count / 2**30:,.1f} GiB"
    return f"{count / 2**20:,.0f} MiB" if count >= 10 << 20 else f"{count / 2**20:.1f} MiB"
