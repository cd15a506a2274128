# A local task for lm-evaluation-harness. docs/guide/exporting.md has the command, to be run from the repository's root.
task: next_words
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/lm-eval/next_words.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: opening
doc_to_choice: endings
doc_to_target: answer
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
