from tbp_verify.core.formatting import format_table


def test_format_table_aligns_by_display_width():
    table = format_table(["name", "value"], [["数", "1"], ["  h", "1,000,000"]])
    assert table.splitlines() == ["name      value", "数            1", "  h   1,000,000"]


def test_format_table_keeps_cells_as_plain_text(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    cells = ["[red]x[/red]", ":smile:", "a " * 200 + "b"]
    assert format_table([*cells, "\x1b[2J"], []) == "  ".join([*cells, "\\x1b[2J"])
