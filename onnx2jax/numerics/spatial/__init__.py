"""Operations on images and signals: convolutions, pooling, resampling and boxes."""
