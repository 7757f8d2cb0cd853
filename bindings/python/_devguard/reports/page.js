"use strict";

// Each line of a table is a tbody. Numbers sort by data-value, since their text has units.
function sortBy(heading) {
  const table = heading.closest("table");
  const isText = heading.classList.contains("text");
  const before = heading.getAttribute("aria-sort");
  const ascending = before ? before === "descending" : isText;
  const collator = new Intl.Collator("en", { numeric: true });
  const entries = Array.from(table.tBodies, (body) => {
    const cell = body.rows[0].cells[heading.cellIndex];
    return { body, key: isText ? cell.firstChild?.textContent : cell.dataset.value };
  });
  entries.sort((a, b) => {
    // What was not measured comes last in both directions.
    if (!a.key || !b.key) return !a.key - !b.key;
    return (isText ? collator.compare(a.key, b.key) : a.key - b.key) * (ascending ? 1 : -1);
  });
  table.append(...entries.map((entry) => entry.body));
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
}

for (const heading of document.querySelectorAll(".sortable th")) {
  heading.addEventListener("click", () => sortBy(heading));
}

// Not every browser opens a fold for a link that leads into it.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  const fold = link && document.getElementById(link.hash.slice(1))?.closest("details");
  if (fold) fold.open = true;
});

const theme = document.getElementById("theme");
theme.hidden = false;
theme.addEventListener("click", () => {
  const chosen = document.documentElement.dataset;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  chosen.theme = (chosen.theme ?? system) === "dark" ? "light" : "dark";
});
