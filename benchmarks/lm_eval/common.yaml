# The questions and their labels are model-written. They compare back ends, and measure no ability.
dataset_path: json
dataset_kwargs:
  data_files:
    test: questions.jsonl
test_split: test
doc_to_text: "Question: {{question}}\nAnswer:"
