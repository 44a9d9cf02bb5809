"""The subset of `cumm` that spconv programs use. `sparsevox.install_as_spconv()` installs it under that name."""
