"use strict";

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);

// Tables

const titleOf = (heading) => heading.querySelector("span").textContent;

/** A second click reverses the order. At first, ranks and names rise, and figures fall. */
function risesOnClick(heading) {
  const current = heading.getAttribute("aria-sort");
  return current ? current === "descending" : heading.matches(".name, .rank");
}

function sortBy(heading, ascending) {
  const table = heading.closest("table");
  const byName = heading.classList.contains("name");
  for (const other of all("thead th", table)) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");

  const names = new Intl.Collator("en", { numeric: true });
  const direction = ascending ? 1 : -1;
  // Each body is sorted alone, so that an unranked row never rises above a ranked one.
  for (const body of all(".rows", table)) {
    const rows = [...body.rows].sort((first, second) => {
      if (byName) return direction * names.compare(first.dataset.name, second.dataset.name);
      const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
      // Blanks stay last in both directions.
      const [blankA, blankB] = [a, b].map((cell) => !("value" in cell.dataset));
      return blankA || blankB ? blankA - blankB : direction * (a.dataset.value - b.dataset.value);
    });
    body.append(...rows);
  }
}

function hintAtScrolling() {
  for (const box of all(".scroll")) box.previousElementSibling.hidden = box.scrollWidth <= box.clientWidth + 1;
}

// The ranking

/** The visitor's order, which every ranking takes. One that lacks the column goes by rank. */
let order = null;

function sortRanking(ranking) {
  const headings = all("thead th", ranking);
  const heading = headings.find((one) => titleOf(one) === order?.title);
  if (heading) sortBy(heading, order.ascending);
  else if (order) sortBy(headings[0], true);
}

/** Every word must be in the name, whatever its case and punctuation: "ViT-B/16" finds vit_base_patch16. */
function matches(name, query) {
  const words = (text) => text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
  const letters = words(name).join("");
  return words(query).every((word) => letters.includes(word));
}

function ranges(ranks) {
  const spans = [];
  for (const rank of ranks) {
    if (spans.length && rank <= spans.at(-1)[1] + 1) spans.at(-1)[1] = rank;
    else spans.push([rank, rank]);
  }
  return spans.map(([first, last]) => (first === last ? first : `${first}–${last}`));
}

/** Ranks are among the models that take part. A search only hides some of them, and the ties say so. */
function renumber(takingPart, changed) {
  const ranked = takingPart.filter((row) => "value" in row.cells[0].dataset);
  const place = (row) => Number(row.cells[0].dataset.value);
  const rank = new Map(ranked.map((row) => [row, 1 + ranked.filter((one) => place(one) < place(row)).length]));
  for (const row of ranked) {
    const cell = row.querySelector(".ties");
    const tiedWith = new Set(row.dataset.ties.split(" "));
    const ties = ranked.filter((one) => tiedWith.has(one.dataset.model));
    const shown = ties.filter((one) => !one.hidden).map((one) => rank.get(one));
    const rest = ties.length - shown.length;
    const parts = [...ranges(shown.sort((a, b) => a - b)), ...(rest ? [`${rest} not shown`] : [])];
    row.cells[0].textContent = `${rank.get(row)}${ties.length ? "=" : ""}`;
    cell.dataset.whole ??= cell.textContent;
    cell.dataset.value = ties.length;
    cell.textContent = changed ? parts.join(", ") : cell.dataset.whole;
  }
}

function showRanking() {
  const rankings = all(".ranking");
  const ranking = rankings[byId("choice").selectedIndex];
  for (const one of rankings) one.hidden = one !== ranking;

  const rows = all(".rows tr", ranking);
  const takingPart = rows.filter((row) => !(byId("independent").checked && "involved" in row.dataset));
  const visible = takingPart.filter((row) => matches(row.dataset.name, byId("filter").value));
  const shown = new Set(visible.map((row) => row.dataset.model));
  for (const part of all("[data-model]", ranking)) part.hidden = !shown.has(part.dataset.model);
  for (const line of all(".divide", ranking)) line.hidden = !visible.some((row) => row.closest(".unranked"));
  renumber(takingPart, shown.size < rows.length);
  sortRanking(ranking);
  ranking.querySelector(".empty").hidden = shown.size > 0;
  for (const plot of all("figure", ranking)) plot.hidden = shown.size === 0;
  byId("count").value = `Showing ${shown.size} of ${rows.length}`;
  hintAtScrolling();
}

/** The address holds the choices, so that it can be linked. The fragment is left to the sections. */
function writeAddress() {
  const choices = {
    ranking: byId("choice").value,
    find: byId("filter").value,
    independent: byId("independent").checked && "1",
    sort: order?.title,
    order: order && (order.ascending ? "ascending" : "descending"),
  };
  const query = new URLSearchParams(Object.entries(choices).filter(([, value]) => value));
  history.replaceState(null, "", `?${query}#ranking`);
}

function readAddress() {
  const query = new URLSearchParams(location.search);
  const options = [...byId("choice").options];
  byId("choice").selectedIndex = Math.max(0, options.findIndex((one) => one.value === query.get("ranking")));
  byId("filter").value = query.get("find") ?? "";
  byId("independent").checked = query.has("independent");
  order = query.has("sort") ? { title: query.get("sort"), ascending: query.get("order") === "ascending" } : null;
  showRanking();
}

// The gallery

function makeSlider(slider) {
  const move = (percent) => {
    const value = Math.round(Math.min(100, Math.max(0, percent)));
    slider.style.setProperty("--split", `${value}%`);
    slider.setAttribute("aria-valuenow", value);
  };
  const follow = (event) => {
    const box = slider.getBoundingClientRect();
    move((100 * (event.clientX - box.left)) / box.width);
  };
  // A finger may be starting to scroll the page, so it moves the divider only sideways, or by a tap.
  let start = null;
  let dragging = false;
  slider.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    start = event;
    dragging = event.pointerType === "mouse";
    if (!dragging) return;
    slider.setPointerCapture(event.pointerId);
    follow(event);
  });
  slider.addEventListener("pointermove", (event) => {
    if (!start) return;
    const [across, down] = [event.clientX - start.clientX, event.clientY - start.clientY].map(Math.abs);
    dragging ||= across > 8 && across > 2 * down;
    if (dragging) follow(event);
  });
  slider.addEventListener("pointerup", (event) => {
    if (start && Math.abs(event.clientY - start.clientY) < 8) follow(event);
    start = null;
  });
  slider.addEventListener("pointercancel", () => (start = null));
  slider.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -5, ArrowRight: 5, Home: -100, End: 100 }[event.key];
    if (!step) return;
    event.preventDefault();
    move(Number(slider.getAttribute("aria-valuenow")) + step);
  });
}

function makeGallery(gallery) {
  const examples = all(".example", gallery);
  const buttons = examples.map((example) => {
    const button = document.createElement("button");
    button.append(Object.assign(new Image(), { src: example.querySelector("img").src, alt: example.dataset.class }));
    button.addEventListener("click", () => show(example));
    return button;
  });
  function show(chosen) {
    examples.forEach((example, index) => {
      example.hidden = example !== chosen;
      buttons[index].setAttribute("aria-pressed", example === chosen);
    });
  }
  gallery.querySelector(".thumbnails").append(...buttons);
  gallery.addEventListener("input", (event) => {
    gallery.dataset.severity = event.target.value;
    gallery.style.setProperty("--severity", event.target.value);
  });
  show(examples[0]);
}

function showGallery() {
  all(".gallery").forEach((gallery, index) => (gallery.hidden = index !== byId("gallery-choice").selectedIndex));
}

for (const control of all(".controls, .thumbnails, .steps")) control.hidden = false;
for (const button of all("thead button")) {
  button.addEventListener("click", () => {
    const heading = button.closest("th");
    const ascending = risesOnClick(heading);
    sortBy(heading, ascending);
    if (!button.closest(".ranking")) return;
    order = { title: titleOf(heading), ascending };
    writeAddress();
  });
}
if (byId("ranking")) {
  byId("ranking").addEventListener("input", () => (showRanking(), writeAddress()));
  // Also after the browser has put back what the controls held on an earlier visit.
  addEventListener("pageshow", readAddress);
  readAddress();
}
if (byId("gallery")) {
  all(".compare").forEach(makeSlider);
  all(".gallery").forEach(makeGallery);
  byId("gallery-choice").addEventListener("input", showGallery);
  addEventListener("pageshow", showGallery);
  showGallery();
}
addEventListener("resize", hintAtScrolling);
hintAtScrolling();
