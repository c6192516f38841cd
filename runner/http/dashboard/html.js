// The tag for templates. A value in a template becomes text or a property, and never markup.

import { h, htm } from "./vendor/libraries.js";

export const html = htm.bind(h);

/** @typedef {import("preact").ComponentChildren} Content */
