stages:
  draw-demo:
    cmd: logitbank draw-demo
    outs:
      - data/demo
  survey:
    cmd: logitbank survey
    deps:
      - data/demo
    outs:
      - work/inputs:
          cache: false
          persist: true
    always_changed: true
  prepare-1:
    cmd: logitbank prepare --step 1
    deps:
      - work/inputs/code/prepare.json
      - work/inputs/task-1.json
    outs:
      - work/step-1/train/rows
      - work/step-1/val/rows
      - work/step-1/test/rows
      - work/step-1/totals.json
      - work/step-1/floors.json
  cache-features-1:
    cmd: logitbank cache-features --step 1
    deps:
      - work/inputs/code/cache-features.json
      - work/inputs/encoder.json
      - work/step-1/train/rows
      - work/step-1/val/rows
      - work/step-1/test/rows
    params:
      - features
    outs:
      - work/step-1/train/features:
          persist: true
      - work/step-1/val/features:
          persist: true
      - work/step-1/test/features:
          persist: true
  cache-transfer-1:
    cmd: logitbank cache-transfer --step 1
    deps:
      - work/inputs/code/cache-transfer.json
      - work/inputs/transfer-1.json
      - work/step-1/train/rows
      - work/step-1/val/rows
      - work/step-1/test/rows
    outs:
      - work/step-1/train/transfer:
          persist: true
      - work/step-1/transfer.json:
          persist: true
  weights-1:
    cmd: logitbank weights --step 1
    deps:
      - work/inputs/code/weights.json
      - work/step-1/train/rows
      - work/step-1/totals.json
    params:
      - methods
      - seeds
      - options
      - distill
      - teacher
    outs:
      - work/step-1/weights.json
  train-student-1:
    cmd: logitbank train-student --step 1
    deps:
      - work/inputs/code/train-student.json
      - work/step-1/train/rows
      - work/step-1/train/features
      - work/step-1/val/rows
      - work/step-1/val/features
      - work/step-1/train/transfer
      - work/step-1/weights.json
    params:
      - methods
      - seeds
      - options
      - student
      - train
      - distill
      - tasks.0
    outs:
      - work/step-1/models:
          persist: true
  evaluate-1:
    cmd: logitbank evaluate --step 1
    deps:
      - work/inputs/code/evaluate.json
      - work/step-1/models
      - work/step-1/totals.json
      - work/step-1/val/rows
      - work/step-1/test/rows
      - work/step-1/val/features
      - work/step-1/test/features
    params:
      - methods
      - seeds
    outs:
      - work/step-1/evaluation.json
  prepare-2:
    cmd: logitbank prepare --step 2
    deps:
      - work/inputs/code/prepare.json
      - work/inputs/task-2.json
    outs:
      - work/step-2/train/rows
      - work/step-2/val/rows
      - work/step-2/test/rows
      - work/step-2/totals.json
      - work/step-2/floors.json
  cache-features-2:
    cmd: logitbank cache-features --step 2
    deps:
      - work/inputs/code/cache-features.json
      - work/inputs/encoder.json
      - work/step-2/train/rows
      - work/step-2/val/rows
      - work/step-2/test/rows
    params:
      - features
    outs:
      - work/step-2/train/features:
          persist: true
      - work/step-2/val/features:
          persist: true
      - work/step-2/test/features:
          persist: true
  cache-transfer-2:
    cmd: logitbank cache-transfer --step 2
    deps:
      - work/inputs/code/cache-transfer.json
      - work/inputs/transfer-2.json
      - work/step-2/train/rows
      - work/step-2/val/rows
      - work/step-2/test/rows
    outs:
      - work/step-2/train/transfer:
          persist: true
      - work/step-2/transfer.json:
          persist: true
  cache-llm-2:
    cmd: logitbank cache-llm --step 2
    deps:
      - work/inputs/code/cache-llm.json
      - work/inputs/teacher-2.json
      - work/step-2/train/rows
      - work/step-1/totals.json
      - work/step-2/totals.json
    params:
      - teacher
    outs:
      - work/step-2/train/vlm:
          persist: true
      - work/step-2/teacher.json:
          persist: true
  cache-teacher-2:
    cmd: logitbank cache-teacher --step 2
    deps:
      - work/inputs/code/cache-teacher.json
      - work/step-2/train/rows
      - work/step-2/train/features
      - work/step-1/models
    params:
      - methods
      - seeds
      - options
    outs:
      - work/step-2/train/past:
          persist: true
  weights-2:
    cmd: logitbank weights --step 2
    deps:
      - work/inputs/code/weights.json
      - work/step-2/train/rows
      - work/step-1/totals.json
      - work/step-2/totals.json
      - work/step-2/train/vlm
      - work/step-2/train/past
      - work/inputs/teacher-2.json
    params:
      - methods
      - seeds
      - options
      - distill
      - teacher
    outs:
      - work/step-2/weights.json
  train-student-2:
    cmd: logitbank train-student --step 2
    deps:
      - work/inputs/code/train-student.json
      - work/step-2/train/rows
      - work/step-2/train/features
      - work/step-1/val/rows
      - work/step-1/val/features
      - work/step-2/val/rows
      - work/step-2/val/features
      - work/step-2/train/transfer
      - work/step-2/train/vlm
      - work/step-2/train/past
      - work/step-2/weights.json
      - work/step-1/models
    params:
      - methods
      - seeds
      - options
      - student
      - train
      - distill
      - tasks.1
    outs:
      - work/step-2/models:
          persist: true
  evaluate-2:
    cmd: logitbank evaluate --step 2
    deps:
      - work/inputs/code/evaluate.json
      - work/step-1/models
      - work/step-2/models
      - work/step-1/totals.json
      - work/step-1/val/rows
      - work/step-1/test/rows
      - work/step-1/val/features
      - work/step-1/test/features
      - work/step-2/totals.json
      - work/step-2/val/rows
      - work/step-2/test/rows
      - work/step-2/val/features
      - work/step-2/test/features
    params:
      - methods
      - seeds
    outs:
      - work/step-2/evaluation.json
  prepare-3:
    cmd: logitbank prepare --step 3
    deps:
      - work/inputs/code/prepare.json
      - work/inputs/task-3.json
    outs:
      - work/step-3/train/rows
      - work/step-3/val/rows
      - work/step-3/test/rows
      - work/step-3/totals.json
      - work/step-3/floors.json
  cache-features-3:
    cmd: logitbank cache-features --step 3
    deps:
      - work/inputs/code/cache-features.json
      - work/inputs/encoder.json
      - work/step-3/train/rows
      - work/step-3/val/rows
      - work/step-3/test/rows
    params:
      - features
    outs:
      - work/step-3/train/features:
          persist: true
      - work/step-3/val/features:
          persist: true
      - work/step-3/test/features:
          persist: true
  cache-transfer-3:
    cmd: logitbank cache-transfer --step 3
    deps:
      - work/inputs/code/cache-transfer.json
      - work/inputs/transfer-3.json
      - work/step-3/train/rows
      - work/step-3/val/rows
      - work/step-3/test/rows
    outs:
      - work/step-3/train/transfer:
          persist: true
      - work/step-3/transfer.json:
          persist: true
  cache-llm-3:
    cmd: logitbank cache-llm --step 3
    deps:
      - work/inputs/code/cache-llm.json
      - work/inputs/teacher-3.json
      - work/step-3/train/rows
      - work/step-1/totals.json
      - work/step-2/totals.json
      - work/step-3/totals.json
    params:
      - teacher
    outs:
      - work/step-3/train/vlm:
          persist: true
      - work/step-3/teacher.json:
          persist: true
  cache-teacher-3:
    cmd: logitbank cache-teacher --step 3
    deps:
      - work/inputs/code/cache-teacher.json
      - work/step-3/train/rows
      - work/step-3/train/features
      - work/step-1/models
      - work/step-2/models
    params:
      - methods
      - seeds
      - options
    outs:
      - work/step-3/train/past:
          persist: true
  weights-3:
    cmd: logitbank weights --step 3
    deps:
      - work/inputs/code/weights.json
      - work/step-3/train/rows
      - work/step-1/totals.json
      - work/step-2/totals.json
      - work/step-3/totals.json
      - work/step-3/train/vlm
      - work/step-3/train/past
      - work/inputs/teacher-3.json
    params:
      - methods
      - seeds
      - options
      - distill
      - teacher
    outs:
      - work/step-3/weights.json
  train-student-3:
    cmd: logitbank train-student --step 3
    deps:
      - work/inputs/code/train-student.json
      - work/step-3/train/rows
      - work/step-3/train/features
      - work/step-1/val/rows
      - work/step-1/val/features
      - work/step-2/val/rows
      - work/step-2/val/features
      - work/step-3/val/rows
      - work/step-3/val/features
      - work/step-3/train/transfer
      - work/step-3/train/vlm
      - work/step-3/train/past
      - work/step-3/weights.json
      - work/step-2/models
    params:
      - methods
      - seeds
      - options
      - student
      - train
      - distill
      - tasks.2
    outs:
      - work/step-3/models:
          persist: true
  evaluate-3:
    cmd: logitbank evaluate --step 3
    deps:
      - work/inputs/code/evaluate.json
      - work/step-2/models
      - work/step-3/models
      - work/step-1/totals.json
      - work/step-1/val/rows
      - work/step-1/test/rows
      - work/step-1/val/features
      - work/step-1/test/features
      - work/step-2/totals.json
      - work/step-2/val/rows
      - work/step-2/test/rows
      - work/step-2/val/features
      - work/step-2/test/features
      - work/step-3/totals.json
      - work/step-3/val/rows
      - work/step-3/test/rows
      - work/step-3/val/features
      - work/step-3/test/features
    params:
      - methods
      - seeds
    outs:
      - work/step-3/evaluation.json
  report:
    cmd: logitbank report
    deps:
      - work/inputs/code/report.json
      - work/step-1/totals.json
      - work/step-1/floors.json
      - work/step-1/weights.json
      - work/step-1/evaluation.json
      - work/step-1/transfer.json
      - work/step-1/test/rows
      - work/step-2/totals.json
      - work/step-2/floors.json
      - work/step-2/weights.json
      - work/step-2/evaluation.json
      - work/step-2/teacher.json
      - work/step-2/transfer.json
      - work/step-2/test/rows
      - work/step-3/totals.json
      - work/step-3/floors.json
      - work/step-3/weights.json
      - work/step-3/evaluation.json
      - work/step-3/teacher.json
      - work/step-3/transfer.json
      - work/step-3/test/rows
    params:
      - tasks
      - methods
      - seeds
      - train
    outs:
      - results/summary.csv:
          cache: false
      - results/validation.csv:
          cache: false
      - results/weights.csv:
          cache: false
      - results/predictions.csv
      - results/accuracy.csv:
          cache: false
      - results/accuracy.vega.json:
          cache: false
      - results/measures.csv:
          cache: false
      - results/recall.csv:
          cache: false
      - results/confusion.csv:
          cache: false
      - results/epochs.csv:
          cache: false
      - results/epochs.vega.json:
          cache: false
      - results/figures:
          cache: false
      - results/report.html:
          cache: false
      - results/tables:
          cache: false
    metrics:
      - results/metrics.json:
          cache: false
plots:
  - results/accuracy.csv:
      x: step
      y: accuracy
      template: results/accuracy.vega.json
  - results/epochs.csv:
      x: epoch
      y: value
      template: results/epochs.vega.json
