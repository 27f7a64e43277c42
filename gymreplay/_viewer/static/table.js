// The episode table. The server sorts, filters and pages it.

import { $, ask, element, linkTo, number } from "./page.js";

const state = { sort: "episode", order: "asc", page: 0 };
let latest = 0;

export async function showTable() {
  const turn = ++latest;
  const answer = await ask("table", { ...state, ...Object.fromEntries(new FormData($("filters"))) });
  if (turn !== latest) return;
  state.page = answer.page;
  $("episodes").tBodies[0].replaceChildren(...answer.rows.map(tableRow));
  $("matches").textContent = number(answer.matches);
  $("page").textContent = `Page ${number(answer.page + 1)} of ${number(answer.pages)}`;
  $("earlier").disabled = answer.page === 0;
  $("later").disabled = answer.page + 1 === answer.pages;
  for (const button of sortButtons()) {
    const direction = state.order === "asc" ? "ascending" : "descending";
    button.parentElement.ariaSort = button.dataset.sort === state.sort ? direction : null;
  }
}

export const endingOf = (row) => row.ending + (row.partial ? ", start evicted" : "");

function tableRow(row) {
  const link = Object.assign(element("a", "", String(row.episode)), { href: linkTo(row.link) });
  const cells = [link, row.return, number(row.length), String(row.env), endingOf(row)];
  const made = element("tr", "", ...cells.map((cell) => element("td", "", cell)));
  made.onclick = (event) => event.target === link || link.click();
  return made;
}

const sortButtons = () => $("episodes").querySelectorAll("[data-sort]");

function change(changes) {
  Object.assign(state, changes);
  return showTable();
}

for (const button of sortButtons()) {
  const { sort } = button.dataset;
  button.onclick = () => {
    // The highest returns and the longest episodes are the ones that people look for.
    const first = ["return", "length"].includes(sort) ? "desc" : "asc";
    const flipped = state.order === "asc" ? "desc" : "asc";
    change({ sort, order: sort === state.sort ? flipped : first, page: 0 });
  };
}
$("filters").oninput = () => change({ page: 0 });
$("filters").onsubmit = (event) => event.preventDefault();
$("earlier").onclick = () => change({ page: state.page - 1 });
$("later").onclick = () => change({ page: state.page + 1 });
