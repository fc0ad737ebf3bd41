"use strict";
const content = JSON.parse(document.getElementById("content").textContent);
const $ = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];

const AGREEMENT = ["Strongly disagree", "Disagree", "Neither agree nor disagree", "Agree", "Strongly agree"];
const NUMBER_KEYS = "1234567890";
const LONGEST_PLAIN_LIST = 21;
// Pairs come last, since they show what an edit looks like beside its original.
const PARTS = Object.entries({
  realism: {
    items: content.singles,
    prompt: () => "This image looks like a real photograph.",
    options: () => AGREEMENT.map((text, index) => [index + 1, text]),
  },
  label: {
    items: content.singles,
    prompt: () => "Which label fits this image best?",
    options: (item) => [...content.lists[item.list].entries(), [content.none, "None of these"]],
  },
  preserved: {
    items: content.pairs,
    prompt: (item) => `Does the second image also show “${item.name}”?`,
    options: () => [[1, "Yes"], [0, "No"]],
  },
}).map(([name, part]) => ({ name, ...part }));
const ASKED = PARTS.filter((part) => part.items.length);

const STUDY_PREFIX = `image-study/${content.study}/`;
const STORAGE_KEY = STUDY_PREFIX + content.page;
const PREVIOUS_KEY = `previous/${STORAGE_KEY}`;

function withStorage(action) {
  try {
    return action(localStorage);
  } catch {
    $("#forgetful").hidden = false;
    return null;
  }
}

const restored = (key) => withStorage((storage) => JSON.parse(storage.getItem(key)));
let state = restored(STORAGE_KEY);

function commit() {
  withStorage((storage) =>
    state ? storage.setItem(STORAGE_KEY, JSON.stringify(state)) : storage.removeItem(STORAGE_KEY),
  );
  show();
}

function shuffled(count) {
  const draws = crypto.getRandomValues(new Uint32Array(count));
  return [...draws.keys()].sort((a, b) => draws[a] - draws[b]);
}

function newParticipant() {
  const byPart = (make) => Object.fromEntries(PARTS.map((part) => [part.name, make(part)]));
  const bytes = [...crypto.getRandomValues(new Uint8Array(8))];
  return {
    participant: bytes.map((byte) => byte.toString(16).padStart(2, "0")).join(""),
    order: byPart((part) => shuffled(part.items.length)),
    answers: byPart(() => ({})),
    introduced: [],
  };
}

const answered = (part) => Object.keys(state.answers[part.name]).length;
const currentPart = () => ASKED.find((part) => answered(part) < part.items.length);
const currentIndex = (part) => state.order[part.name][answered(part)];

function show() {
  const part = state && currentPart();
  let screen = state ? "end" : "welcome";
  if (part) screen = state.introduced.includes(part.name) ? "question" : `before-${part.name}`;
  for (const element of all("section, form, #loading")) element.hidden = element.id !== screen;
  $("header").hidden = $("#pause").hidden = !part;
  $("footer").hidden = !state;
  $("#saved").textContent = "";
  $("#recover").hidden = !restored(PREVIOUS_KEY);
  $("#repeat").hidden = !withStorage((storage) => Object.keys(storage).some((key) => key.startsWith(STUDY_PREFIX)));
  if (part) {
    const count = `${answered(part) + 1} of ${part.items.length}`;
    $("#position").textContent = `Part ${ASKED.indexOf(part) + 1} of ${ASKED.length}, image ${count}`;
    $("progress").max = ASKED.reduce((sum, each) => sum + each.items.length, 0);
    $("progress").value = ASKED.reduce((sum, each) => sum + answered(each), 0);
  }
  if (screen === "question") showQuestion(part, part.items[currentIndex(part)]);
  $(`#${screen} h1`).focus({ preventScroll: true });
  scrollTo(0, 0);
}

function showQuestion(part, item) {
  $("form").className = part.name;
  showImage("#subject img", item.image);
  $("#reference").hidden = !("reference" in item);
  if ("reference" in item) {
    showImage("#reference img", item.reference);
    $("#reference b").textContent = item.name;
  }
  $("#prompt").textContent = part.prompt(item);
  const options = part.options(item);
  const plain = options.length <= LONGEST_PLAIN_LIST;
  $("#filter").hidden = plain;
  $("#filter").value = "";
  $("#options").replaceChildren(
    ...options.map(([value, text], index) => {
      const key = value === content.none ? "N" : plain ? NUMBER_KEYS[index] : undefined;
      return option(value, text, key);
    }),
  );
  $("#next").disabled = true;
}

const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

function showImage(selector, index) {
  // A reused element would keep showing the last image until this one is decoded.
  const { width, height, alt } = $(selector);
  $(selector).replaceWith(element("img", { width, height, alt, src: content.images[index] }));
}

function option(value, text, key) {
  const label = element("label");
  label.append(element("input", { type: "radio", name: "answer", value }), element("span", { textContent: text }));
  if (key) {
    label.dataset.key = key;
    label.append(element("kbd", { textContent: key, ariaHidden: "true" }));
  }
  return label;
}

function save({ participant, answers }) {
  const { format_version, study, page } = content;
  const file = { format_version, study, page, participant, answers };
  const name = `answers-${participant}.json`;
  const blob = new Blob([JSON.stringify(file, null, 1)], { type: "application/json" });
  element("a", { href: URL.createObjectURL(blob), download: name }).click();
  $("#saved").textContent = `Look for ${name} in your downloads.`;
}

function proceed() {
  if (state) state.introduced.push(currentPart().name);
  else state = newParticipant();
  commit();
}

for (const button of all(".proceed")) button.addEventListener("click", proceed);
for (const button of all(".save")) button.addEventListener("click", () => save(state));
$("#recover").addEventListener("click", () => save(restored(PREVIOUS_KEY)));

$("#restart").addEventListener("click", () => {
  if (!confirm("This saves the present answers to a file and starts again, for someone else. Go on?")) return;
  save(state);
  // A page cannot tell whether its download was blocked or cancelled.
  withStorage((storage) => storage.setItem(PREVIOUS_KEY, JSON.stringify(state)));
  state = null;
  commit();
});

$("#options").addEventListener("change", () => ($("#next").disabled = false));

$("#filter").addEventListener("input", () => {
  const wanted = $("#filter").value.trim().toLowerCase();
  for (const label of all("#options label")) {
    const { checked, value } = label.control;
    const stays = checked || Number(value) === content.none;
    label.hidden = !stays && !label.querySelector("span").textContent.toLowerCase().includes(wanted);
  }
});

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const chosen = $("#options :checked");
  if (!chosen) return;
  const part = currentPart();
  state.answers[part.name][currentIndex(part)] = Number(chosen.value);
  commit();
});

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target === $("#filter")) return;
  const heading = event.target.matches("h1, body");
  if (event.key === "Enter" && heading && !event.repeat) {
    event.preventDefault();
    $("section:not([hidden]) .primary, form:not([hidden]) .primary").click();
  } else if (!$("form").hidden) {
    const labels = all("#options label:not([hidden])");
    const entering = heading && event.key === "ArrowDown";
    const label = entering ? labels[0] : labels.find((each) => each.dataset.key === event.key.toUpperCase());
    if (!label) return;
    event.preventDefault();
    label.control.click();
    label.control.focus();
  }
});

// A second tab follows the first, so that one person never answers a question twice.
addEventListener("storage", (event) => {
  if (event.key !== STORAGE_KEY) return;
  state = restored(STORAGE_KEY);
  show();
});

show();
