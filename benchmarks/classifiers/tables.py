"""The tables of the recorded figures."""

import numpy as np
from tabulate import tabulate

Record = dict[str, dict[str, dict[str, dict[str, float]]]]
"""By table, row, column and seed."""


def _cell(column: str, by_seed: dict[str, float], table: str) -> str:
    values = np.array(list(by_seed.values()))
    if table == "calls":
        return f"{values.mean():.1f}"
    share = column == "AUROC" or (table == "calibration" and column != "Accuracy")
    values, digits = (values, 3) if share else (100 * values, 1)
    return f"{values.mean():.{digits}f} ± {values.std(ddof=len(values) > 1):.{digits}f}"


def tables(record: Record) -> dict[str, str]:
    return {
        table: tabulate(
            [
                {"": row} | {column: _cell(column, own, table) for column, own in cells.items()}
                for row, cells in rows.items()
            ],
            headers="keys",
            tablefmt="github",
            disable_numparse=True,
        )
        for table, rows in record.items()
    }
