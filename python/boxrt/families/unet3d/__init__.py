"""The 3D U-Net family: ModelScope, Zeroscope and I2VGen-XL, with their box adapters."""
