import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";

// The files that predate the linter. Do not add to this list.
import legacyFiles from "./.ci/eslint-ignores.json" with { type: "json" };

const browserFiles = ["{blepos,custom_components}/**/*.{js,mjs,cjs}"];

export default defineConfig([
  globalIgnores([".venv/", "data/", "dist/", ...legacyFiles]),
  js.configs.recommended,
  { files: browserFiles, languageOptions: { globals: globals.browser } },
  { ignores: browserFiles, languageOptions: { globals: globals.node } },
]);
