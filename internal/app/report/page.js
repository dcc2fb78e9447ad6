"use strict";

const pageSize = 100;
const maxIndent = 24;

// A List shows one page of the rows that pass its filter. A row has its cells in c,
// whether it is alarming in a, and its depth in a tree in d.
class List {
  constructor(section) {
    this.find = (selector) => section.querySelector(selector);
    this.rows = JSON.parse(this.find("script").textContent);
    this.kinds = Array.from(section.querySelectorAll("th"), (th) => th.className);
    this.find("input").addEventListener("input", (event) => this.filter(event.target.value));
    this.find("[name=back]").addEventListener("click", () => this.show(this.first - pageSize));
    this.find("[name=next]").addEventListener("click", () => this.show(this.first + pageSize));
    this.filter("");
  }

  filter(query) {
    const words = query.toLowerCase().split(/\s+/).filter(Boolean);
    const passes = (row) => {
      row.text ??= row.c.join(" ").toLowerCase();
      return words.every((word) => row.text.includes(word));
    };
    this.passing = words.length > 0 ? this.rows.filter(passes) : this.rows;
    this.show(0);
  }

  show(first) {
    this.first = Math.max(0, first);
    const page = this.passing.slice(this.first, this.first + pageSize);
    const end = this.first + page.length;
    const total = this.passing.length;
    const count = (n) => n.toLocaleString("en");
    this.find("tbody").replaceChildren(...page.map((row) => this.render(row)));
    this.find("output").textContent = page.length === total ? count(total) : `${count(this.first + 1)}–${count(end)} of ${count(total)}`;
    this.find("[name=back]").disabled = this.first === 0;
    this.find("[name=next]").disabled = end === total;
    this.find(".scroll").scrollTop = 0;
  }

  render(row) {
    const tr = document.createElement("tr");
    tr.classList.toggle("alarm", Boolean(row.a));
    row.c.forEach((text, i) => {
      const td = tr.insertCell();
      td.className = this.kinds[i];
      td.textContent = text;
      if (row.d && this.kinds[i] === "wide") {
        td.classList.add("child");
        td.style.setProperty("--depth", Math.min(row.d, maxIndent));
      }
    });
    return tr;
  }

  goTo(index) {
    this.find("input").value = "";
    this.passing = this.rows;
    this.show(index);
    this.find(".heading").scrollIntoView();
  }
}

const lists = new Map();
for (const section of document.querySelectorAll("section:has(table)")) {
  lists.set(section.id, new List(section));
}
for (const bar of document.querySelectorAll("#timeline rect")) {
  bar.addEventListener("click", () => lists.get("events").goTo(Number(bar.dataset.row)));
}
