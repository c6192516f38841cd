const js = require("@eslint/js");
const globals = require("globals");

module.exports = [
  js.configs.recommended,
  { languageOptions: { sourceType: "commonjs", globals: globals.node } },
  { files: ["**/*.mjs"], languageOptions: { sourceType: "module" } },
  { files: ["runner/http/dashboard/**"], languageOptions: { sourceType: "module", globals: globals.browser } },
  { ignores: ["runner/http/dashboard/vendor/**", "**/*.d.ts"] },
];
