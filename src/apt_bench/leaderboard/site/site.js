"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function sortBy(heading) {
  const table = heading.closest("table");
  const byName = heading.classList.contains("name");
  const startsAscending = byName || heading.cellIndex === 0;
  const ascending = heading.ariaSort ? heading.ariaSort === "descending" : startsAscending;
  for (const other of all("thead th", table)) other.removeAttribute("aria-sort");
  heading.ariaSort = ascending ? "ascending" : "descending";

  const names = new Intl.Collator("en", { numeric: true });
  const direction = ascending ? 1 : -1;
  const rows = [...table.tBodies[0].rows].sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
    if (byName) return direction * names.compare(a.textContent, b.textContent);
    // Blanks stay last in both directions.
    const [blankA, blankB] = [a, b].map((cell) => !("value" in cell.dataset));
    return blankA || blankB ? blankA - blankB : direction * (a.dataset.value - b.dataset.value);
  });
  table.tBodies[0].append(...rows);
}

function showRanking() {
  const chosen = document.getElementById("choice").selectedIndex;
  const wanted = document.getElementById("filter").value.trim().toLowerCase();
  const independentOnly = document.getElementById("independent").checked;
  const rankings = all(".ranking");
  rankings.forEach((ranking, index) => (ranking.hidden = index !== chosen));

  const rows = all("tbody tr", rankings[chosen]);
  for (const row of rows) {
    const name = row.querySelector(".name").textContent.toLowerCase();
    row.hidden = !name.includes(wanted) || (independentOnly && "involved" in row.dataset);
  }
  const shown = new Set(rows.filter((row) => !row.hidden).map((row) => row.dataset.row));
  for (const point of all(".point", rankings[chosen])) {
    point.classList.toggle("faded", !shown.has(point.dataset.row));
  }
  document.getElementById("count").value = `Showing ${shown.size} of ${rows.length}`;
}

for (const button of all(".sortable thead button")) {
  button.addEventListener("click", () => sortBy(button.closest("th")));
}
for (const controls of all(".controls")) {
  controls.hidden = false;
  controls.addEventListener("input", showRanking);
  // After the browser has put back what the controls held on an earlier visit.
  addEventListener("pageshow", showRanking);
  showRanking();
}
for (const slider of all(".compare input")) {
  slider.addEventListener("input", () => slider.parentElement.style.setProperty("--split", `${slider.value}%`));
}
