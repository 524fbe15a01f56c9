# The paper's seven QA datasets, from FlashRAG's copies: marl eval mars-qa model=my-model
# They total about 50,000 questions, each with paid search requests. data.eval_limit=null evaluates all of them.
base: mars-qwen3-8b
data:
  eval:
    nq: hf://datasets/RUC-NLPIR/FlashRAG_datasets/nq/test.jsonl
    triviaqa: hf://datasets/RUC-NLPIR/FlashRAG_datasets/triviaqa/test.jsonl
    popqa: hf://datasets/RUC-NLPIR/FlashRAG_datasets/popqa/test.jsonl
    hotpotqa: hf://datasets/RUC-NLPIR/FlashRAG_datasets/hotpotqa/dev.jsonl
    2wiki: hf://datasets/RUC-NLPIR/FlashRAG_datasets/2wikimultihopqa/dev.jsonl
    musique: hf://datasets/RUC-NLPIR/FlashRAG_datasets/musique/dev.jsonl
    bamboogle: hf://datasets/RUC-NLPIR/FlashRAG_datasets/bamboogle/test.jsonl
  eval_limit: 500
cluster: {gpus: null}
