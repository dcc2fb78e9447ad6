// Shows the view that the address's fragment names, keeps it current, and sends its forms.
import { find, parse } from "./dom.js";
import { closeTerminal, openTerminal } from "./terminal.js";

const refreshPeriod = 2000;
const page = find("#page", HTMLElement);
const notice = find("#notice", HTMLElement);
const offline = find("#offline", HTMLElement);
const signIn = find("#sign-in", HTMLFormElement);

/** What the server last sent for each live part, by ID. @type {Map<string, string>} */
const rendered = new Map();
let loading = new AbortController();
let isLoading = false;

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
    offline.textContent = `The console did not answer, so this page may be out of date. ${String(error)}`;
    offline.hidden = false;
  }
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
  return isSelected || isPointedAt || part.querySelector("details[open], .request :focus") !== null;
}

/**
 * Fetches the view. A "refresh" replaces the live parts that have changed and are not in use,
 * an "update" all that have changed, and a "visit" the whole page.
 * @param {"visit" | "update" | "refresh"} kind
 */
async function load(kind) {
  if (!secret()) return signOut("");
  const { view, params } = route();
  const isWhole = kind === "visit" || !page.hasChildNodes();
  if (!isWhole) params.set("refresh", "");
  loading.abort();
  const mine = (loading = new AbortController());
  isLoading = true;
  document.body.classList.toggle("busy", isWhole);
  const fresh = await ask(`/views/${view}?${params}`, { signal: mine.signal });
  if (mine !== loading) return;
  isLoading = false;
  document.body.classList.remove("busy");
  if (!fresh) return;

  const parts = [...fresh.querySelectorAll("[data-live]")];
  if (isWhole) return show(fresh, parts);
  if (parts.map((part) => part.id).join() !== [...rendered.keys()].join()) return load("visit"); // as when a sandbox ends
  for (const part of parts) {
    const shown = find(`#${part.id}`, HTMLElement);
    if (rendered.get(part.id) === part.outerHTML || (kind === "refresh" && isInUse(shown))) continue;
    rendered.set(part.id, part.outerHTML);
    const scrolled = shown.querySelector(".across")?.scrollLeft ?? 0;
    keepingFocus(() => shown.replaceWith(part));
    part.querySelector(".across")?.scrollTo(scrolled, 0);
  }
}

/**
 * @param {DocumentFragment} fresh
 * @param {Element[]} parts
 */
function show(fresh, parts) {
  closeTerminal();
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
  notice.replaceChildren(answer ?? "");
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

addEventListener("click", ({ target }) => {
  if (!(target instanceof Element)) return;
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
  if (secret() && !document.hidden && !isLoading && !isFinal) void load("refresh");
}, refreshPeriod);

visit();
