"""A small printable table of numbers."""

import pandas as pd


class Table(dict[str, dict[str, float]]):
    """Rows by name, each a dict of columns. ``pandas.DataFrame(table).T`` converts it."""

    def _repr_html_(self) -> str:
        return str(pd.DataFrame(self).T.to_html(float_format="{:.4g}".format))

    def __repr__(self) -> str:
        columns = list(next(iter(self.values()), {}))
        lines = [["", *columns]]
        for name, row in self.items():
            lines.append([name, *(f"{row[column]:.4g}" for column in columns)])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)])
            for name, *cells in lines
        )
