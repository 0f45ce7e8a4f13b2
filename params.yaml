format_version: 2 # of this file; keep it as it is
demo: true # true draws synthetic tasks, and marks results
tasks: # in order; after you change the list, run `logitbank write-dvc`
  - name: "synthetic-kidney"
    path: "data/demo/synthetic-kidney"
  - name: "synthetic-liver"
    path: "data/demo/synthetic-liver"
  - name: "synthetic-bowel"
    path: "data/demo/synthetic-bowel"
features:
  encoder: "microsoft/resnet-18@65a5785d9156231087c481e0c7dd33a5ff6f7e3e"
  grid: 2 # patches along each side
  size: 64 # images are resized to this side; null is the encoder's usual size
  text_encoder: null # of questions; with none, the student learns their words itself
  views: 0 # augmented ones of each image, to train on
  tuned_blocks: 0 # the encoder's last ones, which are trained
  precision: "float32" # float32 or mixed; only float32 is exact
methods: ["lmt-rehearse", "lmt++", "ft", "lmt-recall", "lmt-transfer", "lmt-self"]
seeds: [0, 1, 2]
teacher: # a change here scores the rows again
  model: "microsoft/resnet-18@65a5785d9156231087c481e0c7dd33a5ff6f7e3e" # a hub name, a folder, a store, or a file in teachers/
  prompt: null # null is the one that suits the model
  top: null # scores only each row's K best answers
  candidates: "all" # all or question; question scores only the answers that go with a row's question
  precision: "float32" # float32, mixed, bfloat16 or int8; only float32 is exact
  image_tokens: null # the most for an image, with Qwen-VL
  fitted: # true fits heads on its states, as an image encoder always needs
    grid: 4 # patches along each side
    size: 128 # of an encoder's images
    states: "language" # language or tower; of a VLM
    heads: 2 # trained on all the training rows, and averaged
    folds: 2 # a further head without each, to measure it by
    epochs: null # null is 24, or more for a small task
    tuned_blocks: 0 # the encoder's last ones, which are trained
    box_weight: 1.0 # as in `train`, with `by_frame`
    by_frame: false # true trains heads as students are trained
  spellings: {} # answer: the text to score for it
  others: [] # more teachers, which share χ
  tested: false # true scores test rows too, for the report
transfer: # for lmt-transfer and lmt-self, which do not use `teacher`
  teachers: # they share the weight by their accuracies
    - model: "microsoft/resnet-18@65a5785d9156231087c481e0c7dd33a5ff6f7e3e" # a hub name, a folder, a store, or a file in teachers/
      fitted: # true fits heads on its states, as an image encoder always needs
        grid: 4 # patches along each side
        size: 128 # of an encoder's images
        states: "language" # language or tower; of a VLM
        heads: 2 # trained on all the training rows, and averaged
        folds: 2 # a further head without each, to measure it by
        epochs: null # null is 24, or more for a small task
        tuned_blocks: 0 # the encoder's last ones, which are trained
        box_weight: 1.0 # as in `train`, with `by_frame`
        by_frame: false # true trains heads as students are trained
  questions_per_frame: 16 # drawn for each, unless it is unlabelled and has questions
  training_rows: false # true has the teachers teach these too
  tested: true # true scores test rows too, for the report
student:
  kind: "pooling" # pooling, pooling-standardised, light, visualbert or visualbert-resmlp
  width: 64
  heads: 4
  layers: 1
  dropout: 0.3
train: # a task may have a `rate` and `epochs` of its own
  rate: 0.005
  epochs: 40
  batch_size: 32
  schedule: "cosine" # cosine or constant
  weight_decay: 0.0 # as in AdamW
  box_weight: 1.0 # of boxes, which guide attention
  top_factor: 0.015 # of `rate`, for `tuned_blocks`
  curves: false # true scores validation rows after each epoch
  keep: "last" # last or best; epoch, by validation rows
distill: # a change here trains again, from the same scores
  temperature: 2.0
  scale_by_temperature: true # false gives the paper's equation 1, without the factor δ²
  all_answers: false # true counts an answer that a teacher does not know as wrong
  transform: "inverse" # inverse, negative, normalised, centred or centred-by-question; from the VLM's loss V to logits
  candidates: "all" # all or question; question keeps only the answers that go with a row's question
  calibrate: false # true fits each frozen teacher's temperature to the true answers
  per_class: false # true gives each true answer its own β and χ
  alpha: 0.8 # the weight of the true answers
  domain_share: 0.9 # θ_DS, as a share of 1 - alpha; θ_DI is the rest
  log_base: 2000.0 # N, in log_N of the imbalance ratio
options: # a method not listed has its defaults
  lmt-rehearse:
    rate_factor: 1.0
    rehearsal: 1.0
    questions_per_image: 8
    min_images: 5
  lmt++:
    rate_factor: 0.1
  ft:
    rate_factor: 0.1
  lmt-recall:
    rate_factor: 1.0
    strength: 0.0
    decay: 1.0
    min_images: 5
    questions_per_image: 8
    rehearsal: 0.0
    features: 1024
    ridge: 0.05
    analytic_share: 0.2
    experts: true
    inherited: 0.5
  lmt-transfer:
    rate_factor: 1.0
    strength: 0.0
    decay: 1.0
    min_images: 5
    questions_per_image: 8
    rehearsal: 0.0
    features: 1024
    ridge: 0.05
    analytic_share: 0.2
    experts: true
    inherited: 0.5
    transfer: 2.0
    temperature: 2.0
    epoch_factor: 3
    second_head: true
display_names: {} # method: its name in the tables
compute: # a change reruns nothing
  workers: null # null trains students on every core
  scheduler: null
