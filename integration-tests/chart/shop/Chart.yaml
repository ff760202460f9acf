apiVersion: v2
name: shop
description: Has the traits of public charts that make them hard to apply
version: 1.0.0
