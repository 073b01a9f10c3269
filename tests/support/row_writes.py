"""Functions that write a few rows of their first argument."""


def write_rows(table, at, rows):
    table.index_copy_(0, at, rows.relu())
    return table[:3].sum(0)


def read_then_write(table, at, rows):
    old = table[at]
    table[at] = rows
    return old + table[:2]


def shift(table, at, rows):
    table[1:4] = table[:3].clone()
    return table[at] + rows


def write_then_check(table, at, rows):
    table[:2] = rows
    return table[table[0, :2].abs().long() + at]
