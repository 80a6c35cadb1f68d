// Copies commands, and sorts and filters long tables. The page can be read without it.
"use strict";

const MAX_CHOICES = 16; // a column with more values is filtered by a range or by its text

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

async function copyCommand(button) {
  const code = button.parentElement.querySelector("code");
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that is served over plain HTTP has no clipboard interface.
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

// A column lists its distinct values in order, and gives each row's rank among them, or -1.
const getCellText = (column, row) => column.texts[column.ranks[row]] ?? "–";

// Each filter factory returns its input elements and a predicate on ranks.
function createChoiceFilter({ title, texts }) {
  const choices = [...new Set(texts)].map((text) => new Option(text));
  const select = createElement("select", { ariaLabel: title }, new Option("any"), ...choices);
  const matchesRank = (rank) => !select.selectedIndex || texts[rank] === select.selectedOptions[0].textContent;
  return { inputs: [select], matchesRank };
}

function createRangeFilter({ title, texts, numbers }) {
  const isPercent = texts.every((text) => text.endsWith("%"));
  const inputs = ["from", "to"].map((end) =>
    createElement("input", {
      type: "number",
      step: "any",
      placeholder: isPercent ? `${end} %` : end,
      ariaLabel: `${title} ${end}`,
    }),
  );
  const [from, to] = inputs;
  const getBound = (input) => input.valueAsNumber / (isPercent ? 100 : 1);
  const matchesRank = (rank) =>
    (!from.value || numbers[rank] >= getBound(from)) && (!to.value || numbers[rank] <= getBound(to));
  return { inputs, matchesRank };
}

function createTextFilter({ title, texts }) {
  const input = createElement("input", { type: "text", placeholder: "contains", ariaLabel: title });
  const matchesRank = (rank) => (texts[rank] ?? "").toLowerCase().includes(input.value.toLowerCase());
  return { inputs: [input], matchesRank };
}

function createFilter(column) {
  const hasDuplicateTexts = new Set(column.texts).size < column.texts.length;
  if (column.texts.length <= MAX_CHOICES && !hasDuplicateTexts) return createChoiceFilter(column);
  return column.numbers ? createRangeFilter(column) : createTextFilter(column);
}

class InteractiveTable {
  constructor(root) {
    this.query = (selector) => root.querySelector(selector);
    Object.assign(this, JSON.parse(this.query("script").textContent));
    this.visibleColumns = this.columns.filter((column) => !column.isDetail);
    this.detailColumns = this.columns.filter((column) => column.isDetail);
    this.sortedRows = [...this.columns[0].ranks.keys()];
    this.addFilters();
    this.addSorting();
    this.query(".previous").addEventListener("click", () => this.renderPage(this.firstRow - this.pageSize));
    this.query(".next").addEventListener("click", () => this.renderPage(this.firstRow + this.pageSize));
    this.applyFilters();
  }

  addFilters() {
    this.filters = this.columns.map((column) => {
      const { inputs, matchesRank } = createFilter(column);
      this.query(".filters").append(createElement("fieldset", {}, createElement("legend", {}, column.title), ...inputs));
      return { column, inputs, matchesRank };
    });
    const form = this.query("form");
    form.addEventListener("submit", (event) => event.preventDefault());
    form.addEventListener("input", () => this.applyFilters());
    form.addEventListener("reset", () => setTimeout(() => this.applyFilters())); // after the inputs are cleared
  }

  addSorting() {
    const headers = [...this.query("thead tr").cells];
    headers.forEach((header, index) => {
      const { title, ranks } = this.visibleColumns[index];
      header.replaceChildren(createElement("button", { type: "button", title: "Sort by this column" }, title));
      header.addEventListener("click", () => {
        const sign = header.ariaSort === "ascending" ? -1 : 1;
        for (const other of headers) other.ariaSort = null;
        header.ariaSort = sign > 0 ? "ascending" : "descending";
        const isMissing = (row) => ranks[row] < 0;
        this.sortedRows.sort((a, b) => isMissing(a) - isMissing(b) || sign * (ranks[a] - ranks[b]));
        this.applyFilters();
      });
    });
  }

  applyFilters() {
    let rows = this.sortedRows;
    for (const { column, inputs, matchesRank } of this.filters) {
      const isActive = inputs.some((input) => input.selectedIndex ?? input.value);
      if (isActive) rows = rows.filter((row) => matchesRank(column.ranks[row]));
    }
    for (const word of this.query("[type=search]").value.toLowerCase().match(/\S+/g) ?? []) {
      const hasWord = (row) => this.columns.some((column) => getCellText(column, row).toLowerCase().includes(word));
      rows = rows.filter(hasWord);
    }
    this.matchingRows = rows;
    this.renderPage(0);
  }

  renderPage(firstRow) {
    this.firstRow = firstRow;
    const rows = this.matchingRows.slice(firstRow, firstRow + this.pageSize);
    const counts = [firstRow + 1, firstRow + rows.length, this.matchingRows.length, this.sortedRows.length];
    const [from, to, matching, all] = counts.map((count) => count.toLocaleString("en"));
    const total = matching === all ? all : `the ${matching} that match, out of ${all}`;
    this.query("table").replaceChildren(this.query("thead"), ...rows.map((row) => this.createRowGroup(row)));
    this.query("[role=status]").textContent = rows.length ? `Rows ${from} to ${to} of ${total}.` : "No row matches.";
    const hidden = rows.length === this.matchingRows.length;
    Object.assign(this.query(".previous"), { hidden, disabled: firstRow === 0 });
    Object.assign(this.query(".next"), { hidden, disabled: firstRow + rows.length >= this.matchingRows.length });
  }

  createRowGroup(row) {
    const texts = this.visibleColumns.map((column) => getCellText(column, row));
    const cells = texts.map((text) => createElement("td", { className: text.length > 28 ? "long" : "" }, text));
    const tableRow = createElement("tr", {}, ...cells);
    if (this.detailColumns.length || this.commands.length) {
      const toggle = createElement("button", { type: "button", title: "Show details", ariaExpanded: "false" }, texts[0]);
      cells[0].replaceChildren(toggle);
      tableRow.addEventListener("click", () => {
        const detailsRow = tableRow.nextSibling;
        toggle.ariaExpanded = String(!detailsRow);
        if (detailsRow) detailsRow.remove();
        else tableRow.after(this.createDetailsRow(row));
      });
    }
    return createElement("tbody", {}, tableRow);
  }

  createDetailsRow(row) {
    const pairs = this.detailColumns.map((column) =>
      createElement("div", {}, createElement("dt", {}, column.title), createElement("dd", {}, getCellText(column, row))),
    );
    const content = createElement("div", {}, createElement("dl", {}, ...pairs));
    if (this.commands.length) {
      content.append(this.query("template").content.cloneNode(true));
      content.querySelector("code").textContent = this.commands[row];
    }
    return createElement("tr", { className: "details" }, createElement("td", { colSpan: this.visibleColumns.length }, content));
  }
}

document.documentElement.classList.add("scripted");
document.addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copyCommand(target);
});
for (const root of document.querySelectorAll(".interactive-table")) new InteractiveTable(root);
