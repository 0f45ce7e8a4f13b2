# After you add, remove or reorder tasks here, run `logitbank write-dvc`.
demo: true  # draws the synthetic tasks, and marks every result as synthetic
tasks:  # learnt in this order; each may have a `rate`, `epochs` and `teacher` of its own
  - name: "synthetic-kidney"
    path: "data/demo/synthetic-kidney"
  - name: "synthetic-liver"
    path: "data/demo/synthetic-liver"
  - name: "synthetic-bowel"
    path: "data/demo/synthetic-bowel"

methods: ["lmt++", "lmt-recall", "ft"]
seeds: [0]

teacher:  # a change here scores the rows again
  model: "HuggingFaceTB/SmolVLM-256M-Instruct@d039ab0d4b9311b617e8ffec1d06c8464364aeb3"  # a hub name or a folder
  prompt: "Question: {question} Short answer:"
  precision: float32  # bfloat16 and int8 are faster, and not exact
  spellings: {}  # answer: the text to score for it

features:
  encoder: "microsoft/resnet-18@65a5785d9156231087c481e0c7dd33a5ff6f7e3e"
  grid: 5  # patches along each side

student:
  kind: light  # light, visualbert or visualbert-resmlp
  width: 96
  layers: 2
  heads: 4
  dropout: 0.1

train:
  rate: 0.001
  epochs: 10
  batch_size: 32
  schedule: cosine  # cosine or constant

distill:  # a change here trains again, from the same scores
  temperature: 2.0
  scale_by_temperature: true  # false gives the paper's equation 1, without the factor δ²
  transform: inverse  # the VLM's logits: inverse (1/V), negative, normalised or centred
  per_class: false  # true gives each true answer its own β and χ
  alpha: 0.8  # the weight of the true answers
  domain_share: 0.9  # θ_DS, as a share of 1 - alpha; θ_DI is the rest
  log_base: 2000.0  # N

options:  # of each method; one that is not listed has its defaults
  lmt++:
    rate_factor: 0.1
  lmt-recall:
    rate_factor: 1.0
    strength: 300.0
    decay: 1.0
    min_images: 5
    questions_per_image: 8
    rehearsal: 0.3
    features: 8192
    ridge: 0.05
    analytic_share: 0.5
  ft:
    rate_factor: 0.1

compute:  # a change here reruns nothing
  workers: 1
  scheduler: null
