// Sorting, searching and paging. Cells arrive formatted and ranked, and are only ever set as text.
"use strict";

function enhance(grid) {
  const { cells, ranks, pageRows } = JSON.parse(grid.querySelector("script").textContent);
  const headings = [...grid.querySelectorAll("th")];
  const kinds = headings.map((heading) => heading.className);
  const controls = grid.querySelector(".controls");
  const everyRow = cells[0].map((_, row) => row);
  const searchable = cells.filter((_, column) => kinds[column] !== "number");
  let sorted = everyRow;
  let found = everyRow;
  let page = 0;

  function makeRow(row) {
    const line = document.createElement("tr");
    kinds.forEach((kind, column) => {
      const text = cells[column][row];
      let holder = line.insertCell();
      holder.className = kind;
      holder.toggleAttribute("data-minor", headings[column].hasAttribute("data-minor"));
      if (kind === "tag" && text) {
        holder = holder.appendChild(document.createElement("span"));
        holder.dataset.tag = text;
      }
      holder.textContent = text;
    });
    return line;
  }

  function show() {
    const first = page * pageRows;
    const rows = found.slice(first, first + pageRows);
    grid.querySelector("tbody").replaceChildren(...rows.map(makeRow));
    if (!controls) return;
    const [from, to, total] = [first + 1, first + rows.length, found.length].map((count) =>
      count.toLocaleString("en"),
    );
    const [previous, next] = controls.querySelectorAll("button");
    controls.querySelector("output").value = rows.length ? `${from}–${to} of ${total}` : "No match";
    previous.disabled = page === 0;
    next.disabled = first + pageRows >= found.length;
  }

  function search() {
    const wanted = controls?.querySelector("input").value.trim().toLowerCase();
    const matches = (row) => searchable.some((texts) => texts[row].toLowerCase().includes(wanted));
    found = wanted ? sorted.filter(matches) : sorted;
    page = 0;
    show();
  }

  function sortBy(column) {
    const was = headings[column].getAttribute("aria-sort");
    const descending = was ? was === "ascending" : kinds[column] === "number";
    const rank = ranks[column];
    const sign = descending ? -1 : 1;
    sorted = [...everyRow].sort(
      (a, b) => (rank[a] < 0) - (rank[b] < 0) || sign * (rank[a] - rank[b]),
    );
    headings.forEach((heading) => heading.removeAttribute("aria-sort"));
    headings[column].setAttribute("aria-sort", descending ? "descending" : "ascending");
    search();
  }

  headings.forEach((heading, column) => {
    const button = document.createElement("button");
    button.type = "button";
    button.textContent = heading.textContent;
    button.addEventListener("click", () => sortBy(column));
    heading.replaceChildren(button);
  });
  if (controls) {
    controls.hidden = false;
    controls.querySelector("input").addEventListener("input", search);
    for (const button of controls.querySelectorAll("button")) {
      button.addEventListener("click", () => {
        page += Number(button.dataset.step);
        show();
      });
    }
  }
  show();
}

document.querySelectorAll(".sortable").forEach(enhance);
