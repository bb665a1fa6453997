"""Model families: one package for each architecture, behind the protocols in `base`."""
