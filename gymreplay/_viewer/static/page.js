// Fetching JSON and creating elements. Text only ever enters the page as text nodes.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Only what differs is rewritten, so a long value stays scrolled to where it was.
export function fillFacts(list, pairs) {
  const texts = pairs.flat();
  while (list.children.length > texts.length) list.lastChild.remove();
  texts.forEach((text, at) => {
    const cell = list.children[at] ?? list.appendChild(element(at % 2 ? "dd" : "dt"));
    if (cell.textContent !== text) cell.textContent = text;
  });
}

export function number(value) {
  if (value === null) return "\u2013";
  if (value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e12)) return Number(value.toPrecision(4)).toExponential();
  const digits = Math.abs(value) < 1000 ? { maximumSignificantDigits: 4 } : { maximumFractionDigits: 0 };
  return value.toLocaleString("en-US", digits);
}

export async function ask(question, query = {}) {
  let response;
  try {
    response = await fetch(`api/${question}?${new URLSearchParams(query)}`);
  } catch {
    throw new Error("The viewer has stopped. Start gymreplay view again to go on.");
  }
  const answer = await response.json().catch(() => ({ error: "The viewer failed; see its terminal." }));
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

export function showProblem(error) {
  $("problem").hidden = !error;
  $("problem").textContent = error?.message ?? "";
}

export function linkTo(episode, step = 0, seen = false) {
  return `#episode=${episode}${step ? `&step=${step}` : ""}${seen ? "&seen=1" : ""}`;
}
