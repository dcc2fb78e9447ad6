// Shows the view that the address's fragment names, keeps it current, and sends its forms.
import { find, parse } from "./dom.js";
import { closeTerminal, openTerminal } from "./terminal.js";

const refreshPeriod = 2000;
/** How long a view may take before the page says that it is out of date. */
const patience = 8000;
const page = find("#page", HTMLElement);
const notice = find("#notice", HTMLElement);
const offline = find("#offline", HTMLElement);
const held = find("#held", HTMLElement);
const signIn = find("#sign-in", HTMLFormElement);

/** What the server last sent for each live part, by ID. @type {Map<string, string>} */
const rendered = new Map();
let loading = new AbortController();
let isLoading = false;
/** Whether the page is of an earlier address, so that none of it may be kept. */
let isLeft = true;

// Unlike a cookie, session storage is closed to other ports, and is never sent unasked.
const secret = () => sessionStorage.getItem("secret") ?? "";

function route() {
  const [view, query] = location.hash.slice(1).split("?");
  return { view: /^[a-z]+$/.test(view) ? view : "sandboxes", params: new URLSearchParams(query) };
}

/** @param {string} why */
function signOut(why) {
  sessionStorage.clear();
  loading.abort();
  closeTerminal();
  page.replaceChildren();
  notice.replaceChildren();
  held.hidden = true;
  find("#refusal", HTMLElement).textContent = why;
  signIn.hidden = false;
  find("#sign-in input", HTMLElement).focus();
}

/**
 * Returns the server's answer, or nothing after it has shown why there is none.
 * @param {string} path
 * @param {RequestInit} options
 */
async function ask(path, options) {
  try {
    const reply = await fetch(path, { ...options, headers: { Authorization: `Bearer ${secret()}` }, credentials: "omit" });
    const text = await reply.text();
    if (reply.status === 401) return signOut(text);
    if (!reply.headers.get("Content-Type")?.startsWith("text/html")) throw new Error(text);
    offline.hidden = true;
    return parse(text);
  } catch (error) {
    if (options.signal?.aborted) return;
    showOffline(String(error));
  }
}

/** @param {string} why */
function showOffline(why) {
  offline.textContent = `The console did not answer, so this page may be out of date. ${why}`;
  offline.hidden = false;
}

/**
 * Runs a change of the page, and gives the focus back to the same link or control.
 * @param {() => void} change
 */
function keepingFocus(change) {
  const before = document.activeElement;
  change();
  if (!before || before.isConnected) return;
  const href = before.getAttribute("href");
  const same = before.id ? document.getElementById(before.id) : href && page.querySelector(`[href="${CSS.escape(href)}"]`);
  (same instanceof HTMLElement ? same : find("main", HTMLElement)).focus({ preventScroll: true });
}

/**
 * Reports whether replacing a part would lose the viewer's work, or move a button from under the pointer.
 * @param {Element} part
 */
function isInUse(part) {
  const selection = getSelection();
  const isSelected = selection?.isCollapsed === false && selection.containsNode(part, true);
  const isPointedAt = matchMedia("(hover)").matches && part.querySelector("form:hover") !== null;
  return isSelected || isPointedAt || part.querySelector("details[open], .request :focus, .hold :focus") !== null;
}

/**
 * Fetches the view. A "refresh" replaces the live parts that have changed and are not in use,
 * an "update" all that have changed, and a "visit" the whole page.
 * @param {"visit" | "update" | "refresh"} kind
 */
async function load(kind) {
  if (!secret()) return signOut("");
  const { view, params } = route();
  isLeft ||= kind === "visit" || !page.hasChildNodes();
  const isWhole = isLeft;
  if (!isWhole) params.set("refresh", "");
  loading.abort();
  const mine = (loading = new AbortController());
  isLoading = true;
  document.body.classList.toggle("busy", isWhole);
  const overdue = setTimeout(showOffline, patience, "It is still being asked.");
  const fresh = await ask(`/views/${view}?${params}`, { signal: mine.signal });
  clearTimeout(overdue);
  if (mine !== loading) return;
  isLoading = false;
  document.body.classList.remove("busy");
  if (!fresh) return;

  const parts = [...fresh.querySelectorAll("[data-live]")];
  if (isWhole) return show(fresh, parts);
  const failure = fresh.querySelector("#failure .caveat");
  if (failure && page.querySelector("#terminal")) return showOffline(failure.textContent ?? ""); // a terminal's work is not lost to one failure
  if (parts.map((part) => part.id).join() !== [...rendered.keys()].join()) return load("visit"); // as when a sandbox ends
  for (const part of parts) {
    const shown = find(`#${part.id}`, HTMLElement);
    const hasChanged = rendered.get(part.id) !== part.outerHTML;
    const isHeld = hasChanged && kind === "refresh" && isInUse(shown);
    shown.classList.toggle("held", isHeld);
    if (isHeld || !hasChanged) continue;
    rendered.set(part.id, part.outerHTML);
    const scrolled = shown.querySelector(".across")?.scrollLeft ?? 0;
    keepingFocus(() => shown.replaceWith(part));
    part.querySelector(".across")?.scrollTo(scrolled, 0);
  }
  held.hidden = page.querySelector(".held") === null;
}

/**
 * @param {DocumentFragment} fresh
 * @param {Element[]} parts
 */
function show(fresh, parts) {
  closeTerminal();
  isLeft = false;
  held.hidden = true;
  rendered.clear();
  for (const part of parts) rendered.set(part.id, part.outerHTML);
  signIn.hidden = true;
  keepingFocus(() => page.replaceChildren(fresh));
  page.querySelector("main .tabs [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
  const title = `${page.querySelector("h1")?.textContent} · Paddock`;
  const { params } = route();
  if (params.has("from") || params.has("event")) page.querySelector("#list, #matches")?.scrollIntoView(params.has("from"));
  else if (title !== document.title) scrollTo(0, 0);
  document.title = title;
}

/**
 * @param {HTMLFormElement} form
 * @param {HTMLElement | null} submitter
 */
function fieldsOf(form, submitter) {
  return new URLSearchParams([...new FormData(form, submitter)].flatMap(([name, value]) => (typeof value === "string" ? [[name, value]] : [])));
}

/**
 * @param {HTMLFormElement} form
 * @param {URLSearchParams} fields
 */
async function act(form, fields) {
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  notice.replaceChildren(parse(`<section>Working… An SSH agent may ask you to confirm.</section>`));
  const answer = await ask(`/actions/${form.dataset.action}`, { method: "POST", body: fields });
  form.ariaBusy = null;
  if (!secret()) return;
  notice.replaceChildren(answer ?? parse(`<section class="failed">No answer came, so this may or may not have been done. Check before you go on.</section>`));
  if (!notice.querySelector(".failed")) form.closest("details")?.removeAttribute("open");
  const next = notice.querySelector("a, .run");
  if (next instanceof HTMLElement) next.focus();
  await load("update");
}

/** @param {Record<string, string>} changes */
function addressWith(changes) {
  const { view, params } = route();
  for (const name of ["from", "event"]) params.delete(name);
  for (const [name, value] of Object.entries(changes)) params.set(name, value);
  return `#${view}?${params}`;
}

function visit() {
  const given = /^#secret=(\w+)$/.exec(location.hash);
  if (given) {
    sessionStorage.setItem("secret", given[1]);
    history.replaceState(null, "", "#sandboxes");
  }
  void load("visit");
}

addEventListener("hashchange", visit);

addEventListener("submit", (event) => {
  event.preventDefault();
  const form = /** @type {HTMLFormElement} */ (event.target);
  const fields = fieldsOf(form, event.submitter);
  if (form.dataset.action) return void act(form, fields);
  if (form === signIn) {
    sessionStorage.setItem("secret", encodeURIComponent(fields.get("secret")?.trim() ?? ""));
    form.reset();
  } else {
    history.pushState(null, "", addressWith(Object.fromEntries(fields)));
  }
  void load(fields.has("q") ? "update" : "visit");
});

addEventListener("input", ({ target }) => {
  if (!(target instanceof HTMLInputElement) || target.name !== "q") return;
  history.replaceState(null, "", addressWith({ q: target.value }));
  void load("update");
});

addEventListener("click", (event) => {
  const { target } = event;
  if (!(target instanceof Element)) return;
  // By the second click of a double click, another request's button may be under the pointer.
  if (event.detail > 1 && target.closest("[data-action] button")) event.preventDefault();
  if (target.id === "sign-out") signOut("");
  if (target.id === "dismiss") notice.replaceChildren();
  if (target.id === "connect") openTerminal(secret());
  if (target instanceof SVGRectElement) location.hash = addressWith({ q: "", event: target.dataset.row ?? "" });
  if (target instanceof HTMLAnchorElement && target.hash === location.hash && !target.target) visit();
});

addEventListener("keydown", (event) => {
  if (event.target instanceof HTMLTextAreaElement) return;
  if (event.key === "Escape") {
    notice.replaceChildren();
    page.querySelector("details[open]")?.removeAttribute("open");
  }
  const filter = page.querySelector("[role=search] input");
  if (event.key === "/" && filter instanceof HTMLElement && !(event.target instanceof HTMLInputElement)) {
    event.preventDefault();
    filter.focus();
  }
});

// A search and a sealed record are not asked for again.
setInterval(() => {
  const isFinal = route().view === "search" || page.querySelector("[data-final]") !== null;
  if (secret() && !document.hidden && !isLoading && (isLeft || !isFinal)) void load("refresh");
}, refreshPeriod);

visit();
