// Column filters of the cohort table.
import { formatValue } from "./dom.js";

/** @typedef {(value: Scalar) => boolean} Predicate */

// A comma is accepted only as a thousands separator, so that "1,5" is not read as 15.
const NUMBER_PATTERN = /^[-+]?(\d{1,3}(,\d{3})+(\.\d+)?|\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
/** @type {Record<string, number[]>} The accepted results of `compareWithOperand`. */
const OPERATORS = { "": [0], "=": [0], ">": [1], ">=": [0, 1], "<": [-1], "<=": [-1, 0] };

/**
 * Return the number that `value` denotes, or NaN. Manifest columns store numbers as text.
 * @param {Scalar} value
 */
export function parseNumber(value) {
  if (typeof value === "number") return value;
  const text = String(value).trim();
  return NUMBER_PATTERN.test(text) ? Number(text.replaceAll(",", "")) : Number.NaN;
}

/**
 * Return the sign of `value` minus `operand`. A value that is displayed as `operand` equals it.
 * @param {Scalar} value
 * @param {number} operand
 */
function compareWithOperand(value, operand) {
  return parseNumber(formatValue(value)) === operand ? 0 : Math.sign(parseNumber(value) - operand);
}

/** @param {string} filter Such as 5, >5, <=10,000, 2..9 or 2.. @returns {Predicate | undefined} */
function parseNumericFilter(filter) {
  const bounds = filter.split("..").map((text) => text.trim());
  const terms =
    bounds.length === 2
      ? [bounds[0] && `>=${bounds[0]}`, bounds[1] && `<=${bounds[1]}`].filter(Boolean)
      : [filter];
  const conditions = terms.map((term) => {
    const operator = term.match(/^[<>]?=?/)?.[0] ?? "";
    return { signs: OPERATORS[operator], operand: parseNumber(term.slice(operator.length)) };
  });
  if (!terms.length || conditions.some(({ operand }) => Number.isNaN(operand))) return undefined;
  return (value) =>
    conditions.every(({ signs, operand }) => signs.includes(compareWithOperand(value, operand)));
}

/**
 * Return the predicate that `filter` denotes, or undefined if it cannot be parsed.
 * @param {string} filter
 * @param {boolean} isNumber Whether the column is numeric. Text is matched by substring.
 * @returns {Predicate | undefined}
 */
export function parseFilter(filter, isNumber) {
  if (!filter) return () => true;
  if (isNumber) return parseNumericFilter(filter);
  return (value) => formatValue(value).toLowerCase().includes(filter.toLowerCase());
}
