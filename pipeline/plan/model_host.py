from pipeline.plan.model_pool import PooledModel

ModelHost = PooledModel
