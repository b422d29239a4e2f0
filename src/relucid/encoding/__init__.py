"""Problems as rows of a linear program."""
