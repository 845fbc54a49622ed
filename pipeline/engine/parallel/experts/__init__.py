"""Expert parallelism: each rank has some of the experts and some of the rows. Rank 0 schedules for them all."""
