// Every page works without this. It refreshes them, and shows times in the viewer's zone.
"use strict";

const byId = (id) => document.getElementById(id);

// The theme is set before anything is drawn.

const THEME = "actors-theme";
document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";

function switchTheme() {
  const { dataset } = document.documentElement;
  const wasDark = dataset.theme
    ? dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = wasDark ? "light" : "dark";
  localStorage.setItem(THEME, dataset.theme);
}

// Times

const formatOf = (options) => new Intl.DateTimeFormat(undefined, options);
const FORMATS = {
  full: formatOf({ dateStyle: "medium", timeStyle: "medium" }),
  zoned: formatOf({ dateStyle: "medium", timeStyle: "long" }),
  minute: formatOf({ dateStyle: "medium", timeStyle: "short" }),
  seconds: formatOf({ timeStyle: "medium" }),
  clock: formatOf({ timeStyle: "short" }),
  day: formatOf({ month: "short", day: "numeric" }),
};

function localize(root) {
  for (const time of root.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    if (isNaN(at)) continue; // A name in a sentence only looked like a time.
    time.title = FORMATS.zoned.format(at);
    if (time.dataset.as in FORMATS) time.textContent = FORMATS[time.dataset.as].format(at);
  }
}

// A time that is typed with no zone is the viewer's, and an empty filter only clutters the address.
function tidyFilters(event) {
  for (const [name, value] of [...event.formData]) {
    if (!value) event.formData.delete(name);
    if (["since", "until"].includes(name) && /^\d{4}-\d\d-\d\d([T ][\d:]+)?$/.test(value)) {
      const at = new Date(value.length > 10 ? value.replace(" ", "T") : `${value}T00:00`);
      if (!isNaN(at)) event.formData.set(name, at.toISOString());
    }
  }
}

// Charts

const tip = Object.assign(document.createElement("p"), { className: "tip", hidden: true });

function showReading(event) {
  const plot = event.target.closest?.(".plot");
  tip.hidden = !plot;
  if (!plot) return;
  const figure = plot.closest("figure");
  const readings = figure.dataset.readings.split(" ");
  const box = plot.getBoundingClientRect();
  const share = Math.min(Math.max((event.clientX - box.left) / box.width, 0), 0.999);
  const place = Math.floor(share * readings.length);
  const at = Date.parse(figure.dataset.start) + place * figure.dataset.step * 1000;
  const names = figure.dataset.names.split(" ");
  const figures = readings[place].split("|").map((text, n) => `${names[n]} ${text}`);
  tip.textContent = `${FORMATS.minute.format(at)}\n${figures.join(", ")}`;
  tip.style.left = `${scrollX + box.left + share * (box.width - tip.offsetWidth)}px`;
  tip.style.top = `${scrollY + box.bottom + 4}px`;
}

// Refreshing. The page is changed in place, so focus, scrolling and what is open or typed all stay.

const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.nodeName === "FORM") return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  updateChildren(old, fresh);
}

function updateChildren(old, fresh) {
  const unmatched = new Map();
  for (const node of old.childNodes) {
    if (!unmatched.has(kindOf(node))) unmatched.set(kindOf(node), []);
    unmatched.get(kindOf(node)).push(node);
  }
  const pairs = [...fresh.childNodes].map((node) => [unmatched.get(kindOf(node))?.shift(), node]);
  for (const node of [...unmatched.values()].flat()) node.remove();
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) update(kept, node);
    if (kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
  }
}

// Rows come and go, and one that the viewer has selected, pressed or tabbed to must not.
function isInUse(live) {
  const selection = getSelection();
  if (!selection.isCollapsed && selection.containsNode(live, true)) return true;
  return live.querySelector(":is(tr, li) :focus-visible, a:active") !== null;
}

function warn(text) {
  byId("banner").textContent = text;
  byId("banner").hidden = !text;
}

async function refresh(shownAt) {
  const since = `This is how things stood at ${FORMATS.seconds.format(shownAt)}.`;
  const live = byId("live");
  let response, page;
  try {
    const signal = AbortSignal.timeout(20_000);
    response = await fetch(location.href, { redirect: "manual", signal });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return warn(`The server does not answer; trying again. ${since}`);
  }
  const fresh = page.getElementById("live");
  if (live.querySelector("[data-problem]")) return response.ok && location.reload();
  if (fresh && response.status === 503) return warn(`The database is away; trying again. ${since}`);
  if (fresh && response.status === 404) return warn(`It has been deleted. ${since}`);
  if (!fresh || !response.ok) return warn(`This page cannot be refreshed; reload it. ${since}`);
  warn("");
  document.body.dataset.refresh = page.body.dataset.refresh;
  localize(fresh);
  if (!isInUse(live)) updateChildren(live, fresh);
  return true;
}

async function keepFresh() {
  let shownAt = Date.now();
  let took = 0;
  for (;;) {
    // A page that is slow to make is asked for less often.
    const rest = Math.max(document.body.dataset.refresh * 1000, Math.min(20 * took, 30_000));
    await new Promise((wake) => setTimeout(wake, rest));
    if (document.hidden || byId("pause").ariaPressed === "true") continue;
    const began = Date.now();
    const isFresh = await refresh(shownAt);
    took = isFresh ? Date.now() - began : 0;
    if (isFresh) shownAt = Date.now();
  }
}

document.addEventListener("DOMContentLoaded", () => {
  localize(document);
  document.body.append(tip);
  for (const kind of ["pointermove", "pointerdown"]) document.addEventListener(kind, showReading);
  document.querySelector(".filters form")?.addEventListener("formdata", tidyFilters);
  document.addEventListener("keydown", (event) => {
    if (event.key === "/" && !event.target.matches("input, textarea")) {
      event.preventDefault();
      byId("search").select();
    }
  });
  // A second press must not enqueue or signal twice. Coming back to the page allows one again.
  const button = document.querySelector(".dialog button");
  button?.form.addEventListener("submit", () => (button.disabled = true));
  addEventListener("pageshow", () => button && (button.disabled = false));

  byId("theme").hidden = false;
  byId("theme").addEventListener("click", switchTheme);

  // The outcome of an action is told once, and not at each reload.
  const address = new URL(location);
  address.searchParams.delete("done");
  if (location.search.includes("done=")) history.replaceState(null, "", address);

  if (Number(document.body.dataset.refresh)) {
    const pause = byId("pause");
    pause.hidden = false;
    pause.addEventListener("click", () => (pause.ariaPressed = pause.ariaPressed !== "true"));
    keepFresh();
  }
});
