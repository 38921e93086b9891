// Hides the findings and rows that do not match the controls. The page reads well without it.
const search = document.getElementById("search");
const trouble = document.getElementById("trouble");
const items = [...document.querySelectorAll("[data-name]")];
const rows = items.filter((item) => item.matches("tr"));

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const item of items) {
    const name = item.dataset.name.toLowerCase();
    const calm = trouble.checked && item.classList.contains("calm");
    item.hidden = calm || !words.every((word) => name.includes(word));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${rows.length} rows`;
}

if (search) {
  document.getElementById("controls").hidden = false;
  search.addEventListener("input", filter);
  trouble.addEventListener("change", filter);
  filter();
}
