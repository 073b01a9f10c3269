"use strict";

// Mark the rows that match in both graphs, and bring the first of each into view.
function choose(matches, clicked) {
  for (const graph of document.querySelectorAll(".graph")) {
    const rows = [...graph.querySelectorAll(".node")];
    rows.forEach((row) => row.classList.toggle("chosen", matches(row)));
    const first = rows.find(matches);
    if (first && !graph.contains(clicked)) graph.scrollTop = first.offsetTop - graph.clientHeight / 3;
  }
}

document.addEventListener("click", (event) => {
  const clicked = event.target.closest("[data-layer]");
  if (!clicked) return;
  choose((row) => row.dataset.layer === clicked.dataset.layer, clicked);
  if (!clicked.matches(".node")) document.querySelector(".graph").scrollIntoView({ block: "nearest" });
});

document.querySelector("input").addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase();
  choose((row) => wanted !== "" && row.textContent.toLowerCase().includes(wanted), null);
});
