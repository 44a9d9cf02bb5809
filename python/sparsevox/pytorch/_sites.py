"""The names that pickles of sparsevox 0.1.0 store for the entries of an `indice_dict`."""

from typing import Any

from .._tensor import indice_data
from .._torch import sites


class Sites:
    of = staticmethod(sites.Sites.from_indices)


class IndiceData:
    """It is stored as a named tuple of the source sites, the target sites and the geometry."""

    def __new__(cls, *fields: Any) -> Any:
        return indice_data.IndiceData(*fields)
