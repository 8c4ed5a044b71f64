import js from "@eslint/js";

export default [
  { ignores: ["target"] },
  js.configs.recommended,
  {
    rules: {
      // tsc checks names, and knows the browser's.
      "no-undef": "off",
      eqeqeq: "error",
      "no-eval": "error",
      "no-var": "error",
      "prefer-const": "error",
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
          property,
          message: "Names come from traced processes, and must stay text.",
        })),
      ],
      // The page joins its modules by dropping the lines that import.
      "no-restricted-syntax": [
        "error",
        {
          selector: "ImportDefaultSpecifier, ImportNamespaceSpecifier[parent.source.value=/^\\./]",
          message: "Import by name.",
        },
      ],
    },
  },
  { files: ["eslint.config.js", "tests/**"], rules: { "no-restricted-syntax": "off" } },
];
