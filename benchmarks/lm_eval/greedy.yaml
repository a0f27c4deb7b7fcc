# Accuracy here is whether the answer is the greedy continuation: an exact comparison of floats.
include: common.yaml
task: facts_greedy
output_type: loglikelihood
doc_to_target: " {{choices[label]}}"
metric_list:
  - metric: acc
  - metric: perplexity
