"use strict";
// The page is whole without this. It adds filtering, sorting, and the charts' pointers.
const tip = document.getElementById("tip");
const collator = new Intl.Collator("en", { numeric: true });
const cellsOf = (row) => [...row.firstElementChild.children];

function addFilter(input, rows) {
  const texts = rows.map((row) => cellsOf(row).map((cell) => cell.textContent).join(" ").toLowerCase());
  input.hidden = false;
  input.addEventListener("input", () => {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    // M=16 must not find M=160.
    const needles = words.map((word) => (/=\d+$/.test(word) ? ` ${word} ` : word));
    rows.forEach((row, place) => {
      row.hidden = !needles.every((needle) => texts[place].includes(needle));
    });
  });
}

function addSorting(buttons, body, rows) {
  buttons.forEach((button, column) => {
    button.addEventListener("click", () => {
      const sign = button.dataset.order === "up" ? -1 : 1;
      buttons.forEach((other) => delete other.dataset.order);
      button.dataset.order = sign > 0 ? "up" : "down";
      const isNumeric = button.classList.contains("n");
      const compare = isNumeric ? (a, b) => parseFloat(a) - parseFloat(b) : collator.compare;
      const valued = rows.map((row) => {
        const cell = cellsOf(row)[column];
        return [cell.dataset.n ?? cell.textContent, row];
      });
      valued.sort(([a], [b]) => (a && b ? sign * compare(a, b) : !a - !b));
      body.replaceChildren();
      valued.forEach(([, row]) => body.append(row));
    });
  });
}

function addPointer(chart, rows) {
  const rowAt = (event) => {
    const box = chart.getBoundingClientRect();
    const x = ((event.clientX - box.left) / box.width) * chart.viewBox.baseVal.width;
    const { left, right } = chart.dataset;
    return rows[Math.floor(((x - left) / (right - left)) * rows.length)];
  };
  chart.addEventListener("pointermove", (event) => {
    const row = rowAt(event);
    tip.hidden = !row;
    if (!row) return;
    const [key, , time, gain, library] = cellsOf(row).map((cell) => cell.textContent);
    const facts = [time, gain && `default ${gain}`, library && `library ${library}`];
    tip.textContent = `${key}\n${facts.filter(Boolean).join(", ")}`;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
    tip.style.top = `${event.clientY + 16}px`;
  });
  chart.addEventListener("pointerleave", () => (tip.hidden = true));
  chart.addEventListener("click", (event) => {
    const row = rowAt(event);
    if (!row) return;
    row.hidden = false;
    row.open = true;
    row.scrollIntoView({ block: "nearest" });
  });
}

for (const kernel of document.querySelectorAll(".kernel")) {
  const body = kernel.querySelector(".rows");
  const rows = [...body.children];
  addFilter(kernel.querySelector("input"), rows);
  addSorting([...kernel.querySelectorAll(".titles button")], body, rows);
  kernel.querySelectorAll("svg").forEach((chart) => addPointer(chart, rows));
}
