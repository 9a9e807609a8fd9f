// Legends of overlay layers: color bars, and class lists whose entries can be hidden.
import { createButton, createElement, formatValue } from "./dom.js";

/** @param {Rgb} rgb */
export function formatCssColor(rgb) {
  return `rgb(${rgb.join(" ")})`;
}

/** @param {[low: number, high: number]} limits @param {string} [unit] */
export function createColorBar([low, high], unit) {
  return createElement(
    "div.legend",
    formatValue(low),
    createElement("i.color-bar"),
    formatValue(high),
    unit && createElement("span.muted", unit),
  );
}

/**
 * Create a legend with a button for each class, which toggles its name in `hiddenClasses`.
 * @param {string[]} names
 * @param {string[]} colors
 * @param {Set<string>} hiddenClasses
 * @param {() => void} onToggle
 */
export function createClassLegend(names, colors, hiddenClasses, onToggle) {
  const chips = names.map((name, index) => {
    const swatch = createElement("i", { style: { background: colors[index] } });
    const chip = createButton(".chip.repeatable", [swatch, name], () => {
      if (!hiddenClasses.delete(name)) hiddenClasses.add(name);
      chip.ariaPressed = String(!hiddenClasses.has(name));
      onToggle();
    });
    chip.ariaPressed = String(!hiddenClasses.has(name));
    return chip;
  });
  return createElement("div.legend", chips);
}
