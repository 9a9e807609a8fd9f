// Keyboard entry of a Gleason score as two digits.
import { createElement, setChildren } from "./dom.js";

const PATTERNS = ["3", "4", "5"];

/**
 * Every second digit ends a score, even a rejected one. Otherwise a leftover digit would pair with
 * the first digit of the next score.
 */
export class ScoreEntry {
  element = createElement("span.pending-score");
  /** @type {{ digit: string, version: string | undefined } | undefined} */
  primaryPattern;

  /**
   * Return the score that `digit` completes, or undefined if it is a first digit.
   * Throw unless both digits were typed while the same result was displayed.
   * @param {string} digit
   * @param {string | undefined} version Of the displayed result; undefined while none is ready.
   */
  enterDigit(digit, version) {
    const { primaryPattern } = this;
    this.clear();
    if (!PATTERNS.includes(digit)) {
      if (primaryPattern) throw new Error(`Not saved: ${digit} is not a pattern; use 3, 4 or 5.`);
      return undefined;
    }
    if (!primaryPattern) {
      this.primaryPattern = { digit, version };
      setChildren(this.element, `${digit}+_`);
      return undefined;
    }
    if (!version || version !== primaryPattern.version) {
      throw new Error("Not saved: the card changed while you typed. Type the score again.");
    }
    return `${primaryPattern.digit}+${digit}`;
  }

  clear() {
    this.primaryPattern = undefined;
    setChildren(this.element);
  }
}
