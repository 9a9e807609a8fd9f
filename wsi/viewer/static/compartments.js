// The compartments loop: drawn classes, training with its progress, and the slides to annotate.
import { buildApiUrl, fetchData, postJson, studyEvents } from "./api.js";
import {
  buildPageUrl,
  createButton,
  createElement,
  createTable,
  formatValue,
  setChildren,
} from "./dom.js";
import { formatCssColor } from "./legends.js";

/** @type {Set<string>} The slides opened since the last training, which "Next slide" skips. */
const visitedSlides = new Set();

/** @param {string} slide */
function buildAnnotationUrl(slide) {
  return buildPageUrl("slide", { slide, tool: "t" });
}

/** @param {CompartmentStatus} status */
function createClassTable({ classes, model }) {
  const rows = classes.map(({ name, color, drawing_count, dice }) => [
    createElement(
      "span.chip",
      createElement("i", { style: { background: formatCssColor(color) } }),
      name,
    ),
    drawing_count,
    dice?.toFixed(2) ?? "–",
  ]);
  return [
    createTable(["Class", "Polygons", "Dice"], rows),
    model &&
      createElement(
        "p.note",
        `The current model: ${model.data} Dice is measured on ${model.left_out} left out. `,
        "Training replaces it with a model of the polygons that were drawn here.",
      ),
  ];
}

/** @param {CompartmentStatus} status */
function createProgress({ training, finished_count, slide_count }) {
  if (training.phase === "training") return createElement("p.busy", "Training the model…");
  if (training.phase === "predicting") {
    return [
      createElement("p.busy", `Predicting: ${finished_count} of ${slide_count} slides`),
      createElement("progress", { max: slide_count, value: finished_count }),
    ];
  }
  return training.error && createElement("p.notice.error", training.error);
}

/**
 * Create the summary of the drawings and the model, with the buttons that continue the loop.
 * @param {CompartmentStatus} status
 * @param {string} [currentSlide] Is predicted first, and is not offered as the next slide.
 */
export function createTrainingControls(status, currentSlide) {
  const trainButton = createButton(".primary.needs-saved-input", "Train and predict", async () => {
    await postJson("train", { slide: currentSlide });
    visitedSlides.clear();
    studyEvents.dispatchEvent(new Event("changed"));
  });
  trainButton.disabled = status.training.phase === "training";
  if (currentSlide) visitedSlides.add(currentSlide);
  const otherSlides = status.slides.filter(({ name }) => name !== currentSlide);
  const nextSlide = otherSlides.find(({ name }) => !visitedSlides.has(name)) ?? otherSlides.at(0);
  return createElement(
    "section.training",
    createElement("h2", "Compartment model"),
    status.classes.length > 0 && createClassTable(status),
    createProgress(status),
    createElement(
      "div.actions",
      trainButton,
      nextSlide &&
        createElement(
          "a.button",
          { href: buildAnnotationUrl(nextSlide.name), title: nextSlide.name },
          currentSlide ? "Next slide" : "Annotate",
        ),
    ),
  );
}

/** @param {CompartmentStatus["slides"][number]} slide @returns {Child[]} */
function createSlideCells({ name, status, note, priority, drawing_count }) {
  const src = buildApiUrl("thumbnail", { slide: name });
  return [
    createElement("span.thumbnail", createElement("img", { loading: "lazy", alt: "", src })),
    createElement("a", { href: buildAnnotationUrl(name) }, name),
    drawing_count,
    formatValue(priority),
    [
      status && createElement(`span.badge.${status}`, status),
      note && createElement("div.note", { title: note }, note),
    ],
  ];
}

/** @type {PageOpener} */
export async function openCompartmentsPage(main) {
  async function refresh() {
    const status = await fetchData("compartments");
    const headings = ["", "Slide", "Polygons", "Priority", "Prediction"];
    setChildren(
      main,
      createElement(
        "div.page.narrow",
        createElement("h1", "Compartments"),
        createElement(
          "p",
          "Draw a few polygons of each class, such as tumour and stroma, on a few slides, and ",
          "train. Then draw over the mistakes and train again. Priority is the fraction of a ",
          "slide's tissue that is uncertain or unfamiliar to the model.",
        ),
        createElement("div.panel", createTrainingControls(status)),
        createElement("div.panel", createTable(headings, status.slides.map(createSlideCells))),
        status.slides.length < status.slide_count &&
          createElement("p.muted", `The first ${status.slides.length} of ${status.slide_count}.`),
      ),
    );
  }
  await refresh();
  return { refresh };
}
