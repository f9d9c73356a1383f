"""pandas: joining, saving and comparing a `DataFrame` or a `Series`."""

from collections.abc import Sequence
from typing import Any

from xla_magics.integrations.interface import TableLibrary


class Pandas(TableLibrary):
    """The table operations that `gather` and `Checkpoint` need."""

    packages = ("pandas",)
    is_preloaded = True
    table_base = ("pandas.core.generic", "NDFrame")

    def join(self, tables: Sequence[Any]) -> Any:
        import pandas

        return pandas.concat(tables, ignore_index=_are_numbered(tables))

    def join_in_order(self, tables: Sequence[Any], order: Sequence[int]) -> Any:
        ordered = self.join(tables).iloc[order]
        return ordered.reset_index(drop=True) if _are_numbered(tables) else ordered

    def columns(self, table: Any) -> list[tuple[Any, Any]]:
        if table.ndim == 1:  # a `Series`
            return [(table.name, table)]
        return list(table.items())

    def build(
        self,
        columns: Sequence[tuple[Any, str, Any]],
        labels: Any,
        label_names: list[Any],
        is_one_column: bool,
    ) -> Any:
        import pandas

        index = pandas.Index(labels.tolist()).set_names(label_names)
        series = {
            name: pandas.Series(values, index, name=name).astype(dtype)
            for name, dtype, values in columns
        }
        if is_one_column:
            [column] = series.values()
            return column
        return pandas.DataFrame(series, index)

    def overwrite(self, table: Any, other: Any) -> None:
        table._update_inplace(other)

    def hash_rows(self, table: Any, stride: int) -> Any:
        from pandas.util import hash_pandas_object

        rows = table.iloc[::stride]
        try:
            return hash_pandas_object(rows).to_numpy()
        except TypeError:  # a column of lists
            return hash_pandas_object(rows.index).to_numpy()


def _are_numbered(tables: Sequence[Any]) -> bool:
    """Whether the rows are labelled 0, 1, 2, …, which is the same on every core, and not by ids."""
    return all(list(table.index) == list(range(len(table))) for table in tables)
